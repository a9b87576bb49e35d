//! Element-wise reduction: its types, and the CPU arithmetic that defines it.
//!
//! The simulator's kernels call this code, and the conformance suite holds the GPU's equal to it.

use bytemuck::Pod;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The type of a buffer's elements. Names parse as nccl-tests spells them too.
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
#[strum(ascii_case_insensitive)]
#[allow(missing_docs)]
pub enum DataType {
    #[strum(to_string = "int8", serialize = "i8")]
    I8,
    #[strum(to_string = "uint8", serialize = "u8")]
    U8,
    #[strum(to_string = "int32", serialize = "i32")]
    I32,
    #[strum(to_string = "uint32", serialize = "u32")]
    U32,
    #[strum(to_string = "int64", serialize = "i64")]
    I64,
    #[strum(to_string = "uint64", serialize = "u64")]
    U64,
    #[strum(to_string = "half", serialize = "f16")]
    F16,
    #[strum(to_string = "bfloat16", serialize = "bf16")]
    Bf16,
    #[strum(to_string = "float", serialize = "f32")]
    F32,
    #[strum(to_string = "double", serialize = "f64")]
    F64,
}

impl DataType {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// How two elements combine. Integers wrap; `Min` and `Max` prefer a number to a NaN.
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
pub enum ReduceOp {
    Sum,
    Prod,
    Min,
    Max,
}

/// One element-wise step: `target = op(left, right) / divisor`.
///
/// 16-bit floats are combined and divided as `f32`, then rounded once. Integer division truncates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    /// The type of the elements.
    pub data_type: DataType,
    /// How two of them combine.
    pub op: ReduceOp,
    /// 1, except in the last step of an average.
    pub divisor: u32,
}

impl Reduction {
    /// A reduction that does not divide.
    pub const fn new(data_type: DataType, op: ReduceOp) -> Self {
        Self {
            data_type,
            op,
            divisor: 1,
        }
    }

    /// Combines `right` into `target`, which is also the left operand. Neither needs alignment.
    pub fn apply(self, target: &mut [u8], right: &[u8]) {
        let apply = match self.data_type {
            DataType::I8 => apply::<i8>,
            DataType::U8 => apply::<u8>,
            DataType::I32 => apply::<i32>,
            DataType::U32 => apply::<u32>,
            DataType::I64 => apply::<i64>,
            DataType::U64 => apply::<u64>,
            DataType::F16 => apply::<f16>,
            DataType::Bf16 => apply::<bf16>,
            DataType::F32 => apply::<f32>,
            DataType::F64 => apply::<f64>,
        };
        apply(self, target, right);
    }
}

trait Element: Pod {
    /// `op(self, other) / divisor`.
    fn combine(self, other: Self, op: ReduceOp, divisor: u32) -> Self;
}

fn apply<T: Element>(reduction: Reduction, target: &mut [u8], right: &[u8]) {
    // Constant arguments let each loop vectorise.
    match (reduction.op, reduction.divisor) {
        (ReduceOp::Sum, 0 | 1) => each::<T>(target, right, ReduceOp::Sum, 1),
        (ReduceOp::Prod, 0 | 1) => each::<T>(target, right, ReduceOp::Prod, 1),
        (ReduceOp::Min, 0 | 1) => each::<T>(target, right, ReduceOp::Min, 1),
        (ReduceOp::Max, 0 | 1) => each::<T>(target, right, ReduceOp::Max, 1),
        (op, divisor) => each::<T>(target, right, op, divisor),
    }
}

#[inline(always)]
fn each<T: Element>(target: &mut [u8], right: &[u8], op: ReduceOp, divisor: u32) {
    let size = size_of::<T>();
    for (left, right) in target.chunks_exact_mut(size).zip(right.chunks_exact(size)) {
        let result = bytemuck::pod_read_unaligned::<T>(left).combine(
            bytemuck::pod_read_unaligned(right),
            op,
            divisor,
        );
        left.copy_from_slice(bytemuck::bytes_of(&result));
    }
}

macro_rules! integer_elements {
    ($($type:ty as $wide:ty),*) => {$(
        impl Element for $type {
            #[inline(always)]
            fn combine(self, other: Self, op: ReduceOp, divisor: u32) -> Self {
                let combined = match op {
                    ReduceOp::Sum => self.wrapping_add(other),
                    ReduceOp::Prod => self.wrapping_mul(other),
                    ReduceOp::Min => self.min(other),
                    ReduceOp::Max => self.max(other),
                };
                (<$wide>::from(combined) / <$wide>::from(divisor)) as Self
            }
        }
    )*};
}

macro_rules! float_elements {
    ($($type:ty: $wide:ty, $narrow:expr);*) => {$(
        impl Element for $type {
            #[inline(always)]
            fn combine(self, other: Self, op: ReduceOp, divisor: u32) -> Self {
                let (left, right) = (<$wide>::from(self), <$wide>::from(other));
                let combined = match op {
                    ReduceOp::Sum => left + right,
                    ReduceOp::Prod => left * right,
                    ReduceOp::Min if right < left || left.is_nan() => right,
                    ReduceOp::Max if right > left || left.is_nan() => right,
                    ReduceOp::Min | ReduceOp::Max => left,
                };
                $narrow(combined / divisor as $wide)
            }
        }
    )*};
}

integer_elements!(
    i8 as i64, u8 as u64, i32 as i64, u32 as u64, i64 as i64, u64 as u64
);
float_elements!(f16: f32, f16::from_f32; bf16: f32, bf16::from_f32; f32: f32, f32::from; f64: f64, f64::from);

#[cfg(test)]
mod tests {
    use super::*;

    fn reduced<T: Pod>(reduction: Reduction, mut left: [T; 2], right: [T; 2]) -> [T; 2] {
        reduction.apply(
            bytemuck::bytes_of_mut(&mut left),
            bytemuck::bytes_of(&right),
        );
        left
    }

    #[test]
    fn integers_wrap_and_truncate() {
        let sum = Reduction::new(DataType::I8, ReduceOp::Sum);
        assert_eq!(reduced(sum, [127i8, -3], [1, -4]), [-128, -7]);
        let average = Reduction { divisor: 2, ..sum };
        assert_eq!(reduced(average, [3i8, -3], [4, -4]), [3, -3]);
    }

    #[test]
    fn min_prefers_a_number_to_a_nan() {
        let min = Reduction::new(DataType::F32, ReduceOp::Min);
        assert_eq!(reduced(min, [f32::NAN, 1.0], [2.0, f32::NAN]), [2.0, 1.0]);
    }
}
