//! What ranks must agree on in a call.

use serde::{Deserialize, Serialize};

use super::Algorithm;
use crate::{DataType, ReduceOp, Reduction};

/// How the ranks' elements combine. Integers wrap; `Min` and `Max` prefer a number to a NaN.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[allow(missing_docs)]
pub enum Op {
    Sum,
    Prod,
    Min,
    Max,
    /// The sum, divided by the number of ranks. Integers truncate.
    Avg,
}

impl Op {
    /// The last step of this reduction over `ranks` ranks. Earlier steps do not divide.
    pub fn last_step(self, data_type: DataType, ranks: usize) -> Reduction {
        let (op, divisor) = match self {
            Self::Sum => (ReduceOp::Sum, 1),
            Self::Prod => (ReduceOp::Prod, 1),
            Self::Min => (ReduceOp::Min, 1),
            Self::Max => (ReduceOp::Max, 1),
            Self::Avg => (ReduceOp::Sum, ranks as u32),
        };
        Reduction { data_type, op, divisor }
    }
}

/// A method of [`Communicator`](super::Communicator), as errors name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Operation {
    New,
    Split,
    Synchronize,
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AllToAll,
    AllToAllUneven,
    Barrier,
    Exchange,
}

/// One collective call. Its digest is in the tag of each of its messages, so ranks that disagree
/// never exchange a byte, and checking costs nothing while they agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Call {
    pub operation: Operation,
    pub arithmetic: Option<(DataType, Op)>,
    /// Elements where there is arithmetic, and otherwise bytes.
    pub count: u64,
    pub root: Option<usize>,
    pub algorithm: Algorithm,
    pub on_gpu: bool,
    /// Set only where it changes the messages.
    pub in_place: bool,
    pub is_preparation: bool,
}

impl Call {
    pub fn new(operation: Operation) -> Self {
        Self {
            operation,
            arithmetic: None,
            count: 0,
            root: None,
            algorithm: Algorithm::Auto,
            on_gpu: false,
            in_place: false,
            is_preparation: false,
        }
    }

    /// The first field that differs, and its value in each.
    pub fn difference(&self, other: &Self) -> Option<(&'static str, [String; 2])> {
        let mut fields = std::iter::zip(self.fields(), other.fields());
        let ((name, ours), (_, theirs)) = fields.find(|(ours, theirs)| ours != theirs)?;
        Some((name, [ours, theirs]))
    }

    fn fields(&self) -> [(&'static str, String); 9] {
        fn text(value: Option<impl ToString>) -> String {
            value.map_or_else(String::new, |value| value.to_string())
        }
        let unit = self.arithmetic.map_or("bytes", |_| "elements");
        [
            ("operation", self.operation.to_string()),
            ("purpose", if self.is_preparation { "prepare" } else { "run" }.into()),
            ("type", text(self.arithmetic.map(|it| it.0))),
            ("reduction", text(self.arithmetic.map(|it| it.1))),
            ("count", format!("{} {unit}", self.count)),
            ("root", text(self.root)),
            ("algorithm", self.algorithm.to_string()),
            ("memory", if self.on_gpu { "GPU" } else { "host" }.into()),
            ("buffers", if self.in_place { "in place" } else { "apart" }.into()),
        ]
    }
}
