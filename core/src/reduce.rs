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
        Self { data_type, op, divisor: 1 }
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
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T: Element>(reduction: Reduction, target: &mut [u8], right: &[u8]) {
            specialised::<T>(reduction, target, right);
        }
        // SAFETY: the CPU has the feature.
        return unsafe { with_avx2::<T>(reduction, target, right) };
    }
    specialised::<T>(reduction, target, right);
}

#[inline(always)]
fn specialised<T: Element>(reduction: Reduction, target: &mut [u8], right: &[u8]) {
    // Constant arguments let each loop vectorise.
    match (reduction.op, reduction.divisor) {
        (ReduceOp::Sum, 0 | 1) => each::<T>(target, right, ReduceOp::Sum, 1),
        (ReduceOp::Prod, 0 | 1) => each::<T>(target, right, ReduceOp::Prod, 1),
        (ReduceOp::Min, 0 | 1) => each::<T>(target, right, ReduceOp::Min, 1),
        (ReduceOp::Max, 0 | 1) => each::<T>(target, right, ReduceOp::Max, 1),
        (ReduceOp::Sum, divisor) => each::<T>(target, right, ReduceOp::Sum, divisor),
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
    ($($type:ty: $wide:ty, $widen:expr, $narrow:expr);*) => {$(
        impl Element for $type {
            #[inline(always)]
            fn combine(self, other: Self, op: ReduceOp, divisor: u32) -> Self {
                let (left, right) = ($widen(self), $widen(other));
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

integer_elements!(i8 as i64, u8 as u64, i32 as i64, u32 as u64, i64 as i64, u64 as u64);
float_elements!(
    f16: f32, widen_f16, narrow_f16;
    bf16: f32, widen_bf16, narrow_bf16;
    f32: f32, f32::from, f32::from;
    f64: f64, f64::from, f64::from
);

// `half`'s own conversions branch, which keeps a loop from being vectorised. These only select.

/// What the exponent field of an `f32` has more than that of an equal `f16`.
const F16_BIAS: u32 = (127 - 15) << 23;
/// The least normal `f16`, and the `f32` whose last digit is worth the least subnormal one.
const F16_LEAST_NORMAL: u32 = F16_BIAS + (1 << 23);
const F16_SUBNORMAL_BASE: f32 = 0.5;

#[inline(always)]
fn widen_f16(value: f16) -> f32 {
    let bits = u32::from(value.to_bits());
    let (sign, magnitude) = ((bits & 0x8000) << 16, bits & 0x7fff);
    let subnormal = f32::from_bits(F16_SUBNORMAL_BASE.to_bits() + magnitude) - F16_SUBNORMAL_BASE;
    let bias = if magnitude >= 0x7c00 { 2 * F16_BIAS } else { F16_BIAS };
    let normal = (magnitude << 13) + bias;
    f32::from_bits(sign | if magnitude < 0x400 { subnormal.to_bits() } else { normal })
}

#[inline(always)]
fn narrow_f16(value: f32) -> f16 {
    let (sign, magnitude) = (value.to_bits() >> 16 & 0x8000, value.abs());
    let subnormal = (magnitude + F16_SUBNORMAL_BASE).to_bits() - F16_SUBNORMAL_BASE.to_bits();
    let normal = round_to_even(magnitude.to_bits().wrapping_sub(F16_BIAS), 13).min(0x7c00);
    let number = if magnitude < f32::from_bits(F16_LEAST_NORMAL) { subnormal } else { normal };
    f16::from_bits((sign | if value.is_nan() { 0x7e00 } else { number }) as u16)
}

#[inline(always)]
fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
fn narrow_bf16(value: f32) -> bf16 {
    let number = round_to_even(value.to_bits(), 16);
    bf16::from_bits(if value.is_nan() { 0x7fc0 } else { number } as u16)
}

/// `bits` without its `dropped` lowest.
#[inline(always)]
fn round_to_even(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reduced<T: Pod>(reduction: Reduction, mut left: [T; 2], right: [T; 2]) -> [T; 2] {
        reduction.apply(bytemuck::bytes_of_mut(&mut left), bytemuck::bytes_of(&right));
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
    fn conversions_agree_with_the_half_crate_at_every_value_and_every_tie() {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        for bits in 0..=u16::MAX {
            let (half, brain) = (f16::from_bits(bits), bf16::from_bits(bits));
            assert!(same(widen_f16(half), half.into()) && same(widen_bf16(brain), brain.into()));
            let f16_tie = f32::from(half).midpoint(f16::from_bits(bits.wrapping_add(1)).into());
            let [exact, bf16_tie] = [0, 0x8000].map(|low| u32::from(bits) << 16 | low);
            for near in [f16_tie.to_bits(), 65520f32.to_bits(), exact, bf16_tie] {
                for value in [-1, 0, 1].map(|by| f32::from_bits(near.wrapping_add_signed(by))) {
                    assert!(same(narrow_f16(value).into(), f16::from_f32(value).into()));
                    assert!(same(narrow_bf16(value).into(), bf16::from_f32(value).into()));
                }
            }
        }
    }

    #[test]
    fn min_prefers_a_number_to_a_nan() {
        let min = Reduction::new(DataType::F32, ReduceOp::Min);
        assert_eq!(reduced(min, [f32::NAN, 1.0], [2.0, f32::NAN]), [2.0, 1.0]);
    }
}
