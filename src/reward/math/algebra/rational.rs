//! Operations on rationals that check their result's size before they work it out.
//!
//! The crate's own operators reduce every result with a binary GCD, which takes time quadratic in the larger operand
//! even where the other is 1. Euclid's steps are quick there, and answers mostly have small denominators.

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{Signed, ToPrimitive, Zero};

/// The size of the largest exact number.
pub const MAX_BITS: u64 = 8192;

pub fn bits(value: &BigRational) -> u64 {
    value.numer().bits() + value.denom().bits()
}

/// A whole number that is not negative.
pub fn count(value: &BigRational) -> Option<u32> {
    value.numer().to_u32().filter(|_| value.is_integer())
}

pub fn sum(left: &BigRational, right: &BigRational) -> BigRational {
    reduced(left.numer() * right.denom() + right.numer() * left.denom(), left.denom() * right.denom())
}

pub fn product(left: &BigRational, right: &BigRational) -> BigRational {
    reduced(left.numer() * right.numer(), left.denom() * right.denom())
}

/// `base` is not 0. A tower of powers fails at once.
pub fn power(base: &BigRational, exponent: &BigInt) -> Option<BigRational> {
    let exponent = exponent.to_i32()?;
    ((bits(base) - 2) * u64::from(exponent.unsigned_abs()) <= MAX_BITS).then(|| base.pow(exponent))
}

pub fn factorial(value: &BigRational) -> Option<BigRational> {
    falling(value, count(value)?)
}

pub fn binomial(total: &BigRational, chosen: &BigRational) -> Option<BigRational> {
    let others = count(&sum(total, &-chosen)).unwrap_or(u32::MAX);
    let fewer = count(chosen)?.min(others);
    Some(product(&falling(total, fewer)?, &factorial(&BigInt::from(fewer).into())?.recip()))
}

pub fn gcd(mut left: BigInt, mut right: BigInt) -> BigInt {
    while !right.is_zero() {
        if let (Some(mut left), Some(mut right)) = (left.magnitude().to_u128(), right.magnitude().to_u128()) {
            while right != 0 {
                (left, right) = (right, left % right);
            }
            return left.into();
        }
        let rest = &left % &right;
        (left, right) = (right, rest);
    }
    left.abs()
}

/// The product of `count` factors, each one less than the one before.
fn falling(first: &BigRational, count: u32) -> Option<BigRational> {
    if u64::from(count) * bits(first) > 2 * MAX_BITS {
        return None;
    }
    let above = (0..count).map(|step| first.numer() - first.denom() * step).product();
    Some(reduced(above, first.denom().pow(count)))
}

/// `below` is positive.
fn reduced(above: BigInt, below: BigInt) -> BigRational {
    let divisor = gcd(above.clone(), below.clone());
    BigRational::new_raw(above / &divisor, below / divisor)
}
