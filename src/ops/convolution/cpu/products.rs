//! The inner loops. Each reads a patch at the sums of two lists of offsets.

use super::tiling::Tiling;
use crate::dispatch::simd::prefetch;
use crate::dispatch::simd::vector::{LANES, Vector, VectorWork};

/// The outputs that are summed side by side.
pub(super) const PANEL: usize = 2 * LANES;
/// The rows of a panel that stay in the first-level cache.
const DEPTH: usize = 192;

/// A patch's values, at each sum of one of `rows` and one of `terms`.
#[derive(Clone, Copy)]
pub(super) struct Scattered<'a> {
    values: &'a [f32],
    rows: &'a [usize],
    terms: &'a [usize],
}

impl<'a> Scattered<'a> {
    /// A whole vector must lie at each of those sums.
    pub(super) fn new(values: &'a [f32], rows: &'a [usize], terms: &'a [usize]) -> Self {
        if let [Some(row), Some(term)] = [rows, terms].map(|offsets| offsets.iter().max()) {
            assert!(row + term + LANES <= values.len());
        }
        Self {
            values,
            rows,
            terms,
        }
    }

    /// Where `R` rows start. The last is repeated if there are too few.
    #[inline(always)]
    fn starts<const R: usize>(&self, rows: &[usize]) -> [*const f32; R] {
        let mut starts = [self.values.as_ptr(); R];
        for (index, start) in starts.iter_mut().enumerate() {
            *start = start.wrapping_add(rows[index.min(rows.len() - 1)]);
        }
        starts
    }
}

/// Memory that the caller will need next, and that a product fetches bit by bit as it goes.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    first: *const u8,
    bytes: usize,
}

impl Ahead {
    const LINE: usize = 64;

    /// `len` values from `start` on, which need not exist. Only whole channels lie together, so
    /// where a pass has several tiles this is nothing.
    pub(super) fn new<T>(tiling: &Tiling, values: *const T, start: usize, len: usize) -> Self {
        let bytes = if tiling.tiles.len() == 1 {
            len * size_of::<T>()
        } else {
            0
        };
        Self {
            first: values.wrapping_add(start).cast(),
            bytes,
        }
    }

    #[inline(always)]
    fn fetch(&mut self, lines: usize) {
        for _ in 0..lines {
            prefetch(self.first, 1);
            self.first = self.first.wrapping_add(Self::LINE);
        }
    }
}

/// Adds the product of a scattered matrix and a panel to `sums`. Both have rows of [`PANEL`].
pub(super) struct WithPanel<'a> {
    pub matrix: Scattered<'a>,
    pub panel: &'a [f32],
    /// How many of the columns matter.
    pub width: usize,
    pub sums: &'a mut [f32],
    pub ahead: [Ahead; 2],
}

impl VectorWork for WithPanel<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        match (V::IS_PLENTIFUL, self.width > LANES) {
            (true, true) => self.in_tiles::<V, 8, 2>(),
            (true, false) => self.in_tiles::<V, 8, 1>(),
            (false, true) => self.in_tiles::<V, 3, 2>(),
            (false, false) => self.in_tiles::<V, 6, 1>(),
        }
    }
}

impl WithPanel<'_> {
    /// Of `R` rows and `N` vectors, which stay in registers.
    #[inline(always)]
    fn in_tiles<V: Vector, const R: usize, const N: usize>(self) {
        let (matrix, panel) = (
            self.matrix,
            self.panel.as_chunks::<LANES>().0.as_chunks::<2>().0,
        );
        let sums = self.sums.as_chunks_mut::<LANES>().0.as_chunks_mut::<2>().0;
        let tiles = matrix.terms.len().div_ceil(DEPTH) * matrix.rows.len().div_ceil(R);
        let mut ahead = self
            .ahead
            .map(|ahead| (ahead, ahead.bytes.div_ceil(Ahead::LINE * tiles.max(1))));
        for (terms, panel) in matrix.terms.chunks(DEPTH).zip(panel.chunks(DEPTH)) {
            for (rows, sums) in matrix.rows.chunks(R).zip(sums.chunks_mut(R)) {
                for (ahead, lines) in &mut ahead {
                    ahead.fetch(*lines);
                }
                let (starts, mut tile) = (matrix.starts::<R>(rows), [[V::splat(0.0); N]; R]);
                for (&term, factors) in terms.iter().zip(panel) {
                    let factors = [V::load(&factors[0]), V::load(&factors[1])];
                    for row in 0..R {
                        // SAFETY: `Scattered::new` has checked the farthest.
                        let value = V::splat(unsafe { *starts[row].add(term) });
                        for col in 0..N {
                            tile[row][col] = value.mul_add(factors[col], tile[row][col]);
                        }
                    }
                }
                for (row, tile) in tile.into_iter().enumerate() {
                    if row < rows.len() {
                        for (sum, part) in sums[row].iter_mut().zip(tile) {
                            *sum = part.mul_add(V::splat(1.0), V::load(sum)).to_array();
                        }
                    }
                }
            }
        }
    }
}

/// The same with a vector of neighbouring values for each offset, and one factor for each term.
pub(super) struct WithFactors<'a> {
    pub matrix: Scattered<'a>,
    pub factors: &'a [f32],
    /// A vector for each row, which is overwritten.
    pub sums: &'a mut [f32],
}

impl VectorWork for WithFactors<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        const R: usize = 4;
        let sums = self.sums.as_chunks_mut::<LANES>().0;
        for (rows, sums) in self.matrix.rows.chunks(R).zip(sums.chunks_mut(R)) {
            let (starts, mut tile) = (self.matrix.starts::<R>(rows), [V::splat(0.0); R]);
            for (&term, &factor) in self.matrix.terms.iter().zip(self.factors) {
                for row in 0..R {
                    // SAFETY: `Scattered::new` has checked the farthest.
                    let values = V::load::<f32>(unsafe { &*starts[row].add(term).cast() });
                    tile[row] = values.mul_add(V::splat(factor), tile[row]);
                }
            }
            for (sum, part) in sums.iter_mut().zip(tile) {
                *sum = part.to_array();
            }
        }
    }
}

/// As [`WithFactors`], with a vector of factors for each term. Each row's lanes are added to its sum.
pub(super) struct WithVectors<'a>(pub WithFactors<'a>);

impl VectorWork for WithVectors<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        const R: usize = 5;
        let WithFactors {
            matrix,
            factors,
            sums,
        } = self.0;
        for (rows, sums) in matrix.rows.chunks(R).zip(sums.chunks_mut(R)) {
            let (starts, mut tile) = (matrix.starts::<R>(rows), [V::splat(0.0); R]);
            for (&term, factors) in matrix.terms.iter().zip(factors.as_chunks::<LANES>().0) {
                for row in 0..R {
                    // SAFETY: `Scattered::new` has checked the farthest.
                    let values = V::load::<f32>(unsafe { &*starts[row].add(term).cast() });
                    tile[row] = values.mul_add(V::load(factors), tile[row]);
                }
            }
            for (sum, part) in sums[..rows.len()].iter_mut().zip(tile) {
                *sum += part.sum();
            }
        }
    }
}

/// Transposes a matrix in whole squares of [`LANES`]. Each side comes with its pitch.
pub(super) struct Turn<'a> {
    pub sides: [usize; 2],
    pub source: (&'a [f32], usize),
    pub target: (&'a mut [f32], usize),
}

impl VectorWork for Turn<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let ((source, source_pitch), (target, target_pitch)) = (self.source, self.target);
        for top in (0..self.sides[0]).step_by(LANES) {
            for left in (0..self.sides[1]).step_by(LANES) {
                let mut square = [V::splat(0.0); LANES];
                for (row, values) in square.iter_mut().enumerate() {
                    *values = V::load_padded(&source[(top + row) * source_pitch + left..][..LANES]);
                }
                square = shuffled(shuffled(shuffled(shuffled(square))));
                for (col, values) in square.into_iter().enumerate() {
                    target[(left + col) * target_pitch + top..][..LANES]
                        .copy_from_slice(&values.to_array());
                }
            }
        }
    }
}

/// Rotates the bits of each element's index by one, so four times swap its row and its column.
#[inline(always)]
fn shuffled<V: Vector>(rows: [V; LANES]) -> [V; LANES] {
    let mut next = rows;
    for row in 0..LANES / 2 {
        [next[2 * row], next[2 * row + 1]] = rows[row].interleave(rows[row + LANES / 2]);
    }
    next
}
