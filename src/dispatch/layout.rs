//! How a view lies in its storage, in the forms that kernels can read in place.

use candle_core::Layout;

/// The size and stride of each axis, innermost first, with those that run on into the next merged.
/// There is always at least one.
pub(crate) fn merged_axes(layout: &Layout) -> Vec<(usize, usize)> {
    let mut axes = vec![(1, 1)];
    for (&size, &stride) in layout.dims().iter().zip(layout.stride()).rev() {
        match axes.last_mut() {
            _ if size == 1 => {}
            Some(last) if last.0 == 1 => *last = (size, stride),
            Some(last) if last.0 * last.1 == stride => last.0 *= size,
            _ => axes.push((size, stride)),
        }
    }
    axes
}

/// Dense rows, arranged along three axes. `Rows` in `rows.cuh` reads the same.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowLayout {
    pub sizes: [usize; 3],
    /// Zero for an axis of size one, so that it broadcasts.
    pub strides: [usize; 3],
    pub width: usize,
    /// The distance from each row to the next, if it is always the same.
    pub pitch: Option<usize>,
}

impl RowLayout {
    /// `None` if the rows are not dense, or if three axes cannot describe where they are.
    pub(crate) fn of(layout: &Layout) -> Option<Self> {
        let (dims, strides) = (layout.dims(), layout.stride());
        let Some((&width, leading)) = dims.split_last().filter(|_| !layout.is_contiguous()) else {
            return Some(Self::contiguous(dims));
        };
        let dense = width == 1 || strides[leading.len()] == 1;
        if !dense || leading.len() > 3 || dims.contains(&0) {
            return None;
        }
        let strides = &strides[..leading.len()];
        let pitch = match merged_axes(&Layout::new(leading.into(), strides.to_vec(), 0))[..] {
            [(1, _)] => Some(width),
            [(_, pitch)] => Some(pitch),
            _ => None,
        };
        let mut rows = Self {
            pitch,
            ..Self::contiguous(dims)
        };
        let axes = rows.strides.iter_mut().zip(rows.sizes).rev();
        for ((slot, size), &stride) in axes.zip(strides.iter().rev()) {
            *slot = if size == 1 { 0 } else { stride };
        }
        Some(rows)
    }

    /// Any axes before the last four are merged into the first of those.
    pub(crate) fn contiguous(dims: &[usize]) -> Self {
        let mut inwards = dims.iter().copied().rev();
        let [width, inner, middle] = [(); 3].map(|()| inwards.next().unwrap_or(1));
        let sizes = [inwards.product(), middle, inner];
        let strides = [middle * inner * width, inner * width, width];
        Self {
            sizes,
            strides: std::array::from_fn(|axis| strides[axis] * usize::from(sizes[axis] > 1)),
            width,
            pitch: Some(width),
        }
    }

    #[inline(always)]
    pub(crate) fn count(&self) -> usize {
        self.sizes[0] * self.sizes[1] * self.sizes[2]
    }

    #[inline(always)]
    pub(crate) fn is_contiguous(&self) -> bool {
        self.pitch == Some(self.width)
    }

    /// Where the row with this number is on each axis.
    #[inline(always)]
    pub(crate) fn place(&self, index: usize) -> [usize; 3] {
        let [_, middle, inner] = self.sizes;
        [
            index / inner / middle,
            index / inner % middle,
            index % inner,
        ]
    }

    #[inline(always)]
    pub(crate) fn offset(&self, [a, b, c]: [usize; 3]) -> usize {
        a * self.strides[0] + b * self.strides[1] + c * self.strides[2]
    }
}
