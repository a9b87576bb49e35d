//! Kernels: a launch on hardware, a model on the simulator.

use std::ffi::c_void;
use std::time::Duration;

use crate::backend::{Ptr, Result, Span};
use crate::{Pattern, Reduction};

/// One of gdrkit's own kernels. They reach GPU and pinned memory; an empty range is a no-op.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kernel {
    /// Writes a pattern over `target`.
    Fill { target: Span, pattern: Pattern },
    /// Adds to the aligned 8-byte word at `mismatches` the number of elements that differ from the
    /// pattern. `element_bytes` is 1, 2, 4 or 8.
    Compare { actual: Span, pattern: Pattern, element_bytes: u32, mismatches: Ptr },
    /// Copies with the GPU's cores rather than its copy engine. The ranges do not overlap.
    Copy { target: Ptr, source: Span },
    /// Reduces `target.len` bytes, aligned to their elements. `target` may be exactly an operand.
    Reduce { target: Span, left: Ptr, right: Ptr, reduction: Reduction },
    /// Spins until the aligned 8-byte word meets the condition.
    WaitFlag { flag: Ptr, condition: Condition },
    /// Writes an aligned 8-byte word, after everything before it.
    SetFlag { flag: Ptr, value: u64 },
    /// Keeps the stream busy.
    Busy(Duration),
}

/// What a waiting stream wants of a word (S12).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The wrapping difference `word - value`, as a signed number, is not negative.
    AtLeast(u64),
    /// `word == value`.
    Equal(u64),
    /// `word & value != 0`.
    And(u64),
    /// `!(word | value) != 0`.
    Nor(u64),
}

impl Condition {
    /// Whether `word` ends the wait.
    pub const fn is_met(self, word: u64) -> bool {
        match self {
            Self::AtLeast(value) => word.wrapping_sub(value).cast_signed() >= 0,
            Self::Equal(value) => word == value,
            Self::And(value) => word & value != 0,
            Self::Nor(value) => !(word | value) != 0,
        }
    }
}

/// A `CUstream`, whose context is current during the launch.
#[derive(Clone, Copy, Debug)]
pub struct RawStream(pub *mut c_void);

/// The real launch of a [`UserKernel`].
pub type Launch<'a> = Box<dyn FnOnce(RawStream) -> Result<()> + 'a>;

/// A kernel's arithmetic: the bytes of its inputs, and of its outputs to overwrite.
pub type Compute = Box<dyn FnOnce(&[&[u8]], &mut [&mut [u8]]) + Send>;

/// One step of a kernel's model. The simulator checks each when it runs.
#[allow(missing_docs)]
pub enum Step {
    /// Reads a range.
    Read(Span),
    /// Writes a range with bytes that the simulator does not know. Comparing them is an error.
    Write(Span),
    /// Does what one of gdrkit's own kernels does.
    Like(Kernel),
    /// Reads `inputs` and writes `outputs` through a closure.
    Compute { inputs: Vec<Span>, outputs: Vec<Span>, function: Compute },
}

/// The caller's own kernel or library call, with a model of what it touches.
///
/// ```
/// # use gdrkit::backend::{Span, gpu::UserKernel};
/// # use std::time::Duration;
/// # let (a, b, c) = (Span::default(), Span::default(), Span::default());
/// let gemm = UserKernel::new("gemm", |_raw_stream| Ok(()) /* call cuBLAS here */)
///     .reads(a)
///     .reads(b)
///     .takes(Duration::from_micros(40))
///     .writes(c);
/// assert_eq!(gemm.model.len(), 4);
/// ```
pub struct UserKernel<'a> {
    /// What findings and traces call it.
    pub name: &'static str,
    /// What hardware runs, inside [`Gpu::launch`](super::Gpu::launch).
    pub launch: Launch<'a>,
    /// What the simulator runs, in the stream's order.
    pub model: Vec<Step>,
}

impl<'a> UserKernel<'a> {
    /// A kernel whose model is still empty.
    pub fn new(name: &'static str, launch: impl FnOnce(RawStream) -> Result<()> + 'a) -> Self {
        Self { name, launch: Box::new(launch), model: Vec::new() }
    }

    fn step(mut self, step: Step) -> Self {
        self.model.push(step);
        self
    }

    /// Adds [`Step::Read`].
    #[must_use]
    pub fn reads(self, span: Span) -> Self {
        self.step(Step::Read(span))
    }

    /// Adds [`Step::Write`].
    #[must_use]
    pub fn writes(self, span: Span) -> Self {
        self.step(Step::Write(span))
    }

    /// Adds [`Step::Like`].
    #[must_use]
    pub fn like(self, kernel: Kernel) -> Self {
        self.step(Step::Like(kernel))
    }

    /// Adds time beyond that of its memory traffic.
    #[must_use]
    pub fn takes(self, duration: Duration) -> Self {
        self.like(Kernel::Busy(duration))
    }

    /// Adds [`Step::Compute`].
    #[must_use]
    pub fn computes(
        self,
        inputs: &[Span],
        outputs: &[Span],
        function: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) + Send + 'static,
    ) -> Self {
        self.step(Step::Compute {
            inputs: inputs.to_vec(),
            outputs: outputs.to_vec(),
            function: Box::new(function),
        })
    }
}
