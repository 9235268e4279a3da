//! Which values a convolution multiplies. One of one dimension has a height of one.

/// How windows lie on one axis of an image.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub image: usize,
    pub windows: usize,
    pub kernel: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

/// An image, and the maps that filters make of it. A transposed convolution goes from maps to image.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub batch: usize,
    pub groups: usize,
    /// Of the image, in each group.
    pub channels: usize,
    /// In each group.
    pub filters: usize,
    pub axes: [Axis; 2],
}

/// One axis of a [`Pass`], and `Sweep` in `convolution.cu`. Each of `count` places sums over `taps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Sweep {
    pub count: usize,
    pub taps: usize,
    /// The length of the source, and how far apart neighbouring places read it.
    pub source: usize,
    pub step: usize,
    /// Where the first place's first tap reads, and how far apart its taps do.
    first_read: isize,
    read_step: isize,
    /// The length of the kernel, and which of its weights the taps are.
    kernel: usize,
    first_tap: usize,
    tap_step: usize,
    /// The length of the target, and which of its elements the places are.
    pub target: usize,
    first_place: usize,
    pub place_step: usize,
}

/// Sums of products of a source with weights, which fill all or a regular part of a target. `Pass` in
/// `convolution.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Pass {
    pub batch: usize,
    pub groups: usize,
    /// The channels that each group has in the source and in the target.
    pub inputs: usize,
    pub outputs: usize,
    /// The kernels between one input and the next in the weight, and between outputs.
    input_stride: usize,
    output_stride: usize,
    pub sweeps: [Sweep; 2],
}

const _: () = assert!(size_of::<Pass>() == 240);

/// Together they fill a target.
pub(super) struct Passes {
    first: Pass,
    rest: Box<dyn Iterator<Item = Pass>>,
}

impl Passes {
    pub(super) fn target_len(&self) -> usize {
        self.first.batch * self.first.groups * self.first.outputs * self.first.target_area()
    }

    pub(super) fn all(self) -> impl Iterator<Item = Pass> {
        std::iter::once(self.first).chain(self.rest)
    }
}

impl Axis {
    pub(super) const FLAT: Self = Self {
        image: 1,
        windows: 1,
        kernel: 1,
        stride: 1,
        padding: 0,
        dilation: 1,
    };

    fn forwards(self) -> Sweep {
        Sweep {
            count: self.windows,
            taps: self.kernel,
            source: self.image,
            step: self.stride,
            first_read: -(self.padding as isize),
            read_step: self.dilation as isize,
            kernel: self.kernel,
            first_tap: 0,
            tap_step: 1,
            target: self.windows,
            first_place: 0,
            place_step: 1,
        }
    }

    fn remainders(self) -> usize {
        self.stride.min(self.image)
    }

    /// Pixels that are a stride apart meet the same taps. So with a sweep for each remainder, every
    /// pixel is gathered once, and no product is with a gap between windows.
    fn backwards(self, first_place: usize) -> Sweep {
        let (stride, dilation) = (self.stride as isize, self.dilation as isize);
        let window_at =
            |tap: usize| (first_place + self.padding) as isize - tap as isize * dilation;
        let taps = Vec::from_iter((0..self.kernel).filter(|&tap| window_at(tap) % stride == 0));
        let first_tap = taps.first().copied().unwrap_or(0);
        let tap_step = taps.get(1).map_or(0, |second| second - first_tap);
        Sweep {
            count: (self.image - first_place).div_ceil(self.stride),
            taps: taps.len(),
            source: self.windows,
            step: 1,
            first_read: window_at(first_tap) / stride,
            read_step: -(tap_step as isize) * dilation / stride,
            kernel: self.kernel,
            first_tap,
            tap_step,
            target: self.image,
            first_place,
            place_step: self.stride,
        }
    }
}

impl Geometry {
    pub(super) fn to_maps(self) -> Pass {
        Pass {
            batch: self.batch,
            groups: self.groups,
            inputs: self.channels,
            outputs: self.filters,
            input_stride: 1,
            output_stride: self.channels,
            sweeps: self.axes.map(Axis::forwards),
        }
    }

    /// Those that fill the image, or else the one that fills the maps. A large stride makes many.
    pub(super) fn passes(self, to_image: bool) -> Passes {
        if !to_image {
            return Passes {
                first: self.to_maps(),
                rest: Box::new(std::iter::empty()),
            };
        }
        let pass = move |sweeps| Pass {
            inputs: self.filters,
            outputs: self.channels,
            input_stride: self.channels,
            output_stride: 1,
            sweeps,
            ..self.to_maps()
        };
        let [down, across] = self.axes;
        let rows = (0..down.remainders()).map(move |row| down.backwards(row));
        let all = rows.flat_map(move |row| {
            (0..across.remainders()).map(move |col| pass([row, across.backwards(col)]))
        });
        Passes {
            first: pass([down.backwards(0), across.backwards(0)]),
            rest: Box::new(all.skip(1)),
        }
    }

    /// That of a convolution which only copies the maps.
    #[cfg(feature = "cuda")]
    pub(super) fn of_maps(self) -> Self {
        let pointwise = |Axis { windows, .. }| Axis {
            image: windows,
            windows,
            ..Axis::FLAT
        };
        Self {
            channels: self.filters,
            axes: self.axes.map(pointwise),
            ..self
        }
    }
}

impl Sweep {
    /// Outside the source lies padding.
    pub(super) fn read(&self, place: usize, tap: usize) -> isize {
        self.first_read + tap as isize * self.read_step + (place * self.step) as isize
    }

    pub(super) fn place(&self, place: usize) -> usize {
        self.first_place + place * self.place_step
    }
}

impl Pass {
    pub(super) fn taps(&self) -> usize {
        self.sweeps[0].taps * self.sweeps[1].taps
    }

    /// The products in each sum.
    pub(super) fn terms(&self) -> usize {
        self.inputs * self.taps()
    }

    /// In one channel.
    pub(super) fn places(&self) -> usize {
        self.sweeps[0].count * self.sweeps[1].count
    }

    pub(super) fn source_area(&self) -> usize {
        self.sweeps[0].source * self.sweeps[1].source
    }

    pub(super) fn target_area(&self) -> usize {
        self.sweeps[0].target * self.sweeps[1].target
    }

    /// Whether a group has too few outputs to fill a vector or a tile of a product, as in a depthwise layer.
    pub(super) fn is_thin(&self) -> bool {
        self.outputs < 8
    }

    /// Where an output's weights start.
    pub(super) fn first_weight(&self, group: usize, output: usize) -> usize {
        (group * self.inputs * self.outputs + output * self.output_stride)
            * self.sweeps[0].kernel
            * self.sweeps[1].kernel
    }

    /// How far from there the weight of each term is.
    pub(super) fn weights(&self) -> Vec<usize> {
        let [down, across] = self.sweeps;
        let weight = |term: usize| {
            let (input, y, x) = (
                term / self.taps(),
                term / across.taps % down.taps,
                term % across.taps,
            );
            let row = input * self.input_stride * down.kernel + down.first_tap + y * down.tap_step;
            row * across.kernel + across.first_tap + x * across.tap_step
        };
        (0..self.terms()).map(weight).collect()
    }
}
