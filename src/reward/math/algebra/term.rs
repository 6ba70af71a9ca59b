//! One term of an exact number: a rational times roots and powers, in a form that equal terms share.

use std::collections::BTreeMap;

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{One, Signed, ToPrimitive, Zero};

use super::rational::{self, MAX_BITS};

/// Factors above this are not looked for. Missing one can only make equal roots look different, never the reverse.
const LARGEST_TRIAL_DIVISOR: u32 = 1000;
/// What a term or factor counts for besides its digits, so that the size limit also limits their number.
const OVERHEAD_BITS: u64 = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Base {
    /// A prime, or -1, whose square root is `i`.
    Integer(BigInt),
    Pi,
    E,
}

impl Base {
    pub fn minus_one() -> Self {
        Self::Integer(-BigInt::one())
    }
}

/// A product of bases, each with its exponent. An integer's is between 0 and 1; none is 0.
pub type Radical = BTreeMap<Base, BigRational>;

#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    pub coefficient: BigRational,
    pub radical: Radical,
}

impl Term {
    /// Gathers equal bases, and moves whole powers of integers into the coefficient.
    fn new(mut coefficient: BigRational, factors: impl Iterator<Item = (Base, BigRational)>) -> Option<Self> {
        let mut radical = Radical::new();
        for (base, exponent) in factors {
            *radical.entry(base).or_default() += exponent;
        }
        for (base, exponent) in &mut radical {
            if let Base::Integer(integer) = base {
                let whole = exponent.floor();
                coefficient =
                    rational::product(&coefficient, &rational::power(&integer.clone().into(), whole.numer())?);
                *exponent -= whole;
                if rational::bits(&coefficient) > 2 * MAX_BITS {
                    return None;
                }
            }
        }
        radical.retain(|_, exponent| !exponent.is_zero());
        Some(Self { coefficient, radical })
    }

    pub fn bits(&self) -> u64 {
        let factor_bits = |(base, exponent): (&Base, &BigRational)| match base {
            Base::Integer(integer) => OVERHEAD_BITS + rational::bits(exponent) + integer.bits(),
            Base::Pi | Base::E => OVERHEAD_BITS + rational::bits(exponent),
        };
        OVERHEAD_BITS + rational::bits(&self.coefficient) + self.radical.iter().map(factor_bits).sum::<u64>()
    }

    pub fn is_real(&self) -> bool {
        self.radical.is_empty() || !self.radical.contains_key(&Base::minus_one())
    }

    pub fn times(&self, other: &Self) -> Option<Self> {
        let factors = self.radical.clone().into_iter().chain(other.radical.clone());
        Self::new(rational::product(&self.coefficient, &other.coefficient), factors)
    }

    pub fn power(&self, exponent: &BigRational) -> Option<Self> {
        let mut factors: Vec<_> = self.radical.iter().map(|(base, own)| (base.clone(), own * exponent)).collect();
        if exponent.is_integer() {
            return Self::new(rational::power(&self.coefficient, exponent.numer())?, factors.into_iter());
        }
        if !self.is_real() {
            return None;
        }
        if self.coefficient.is_negative() {
            // An odd root is real, and a square root imaginary.
            let of_minus_one = match exponent.denom() {
                degree if degree.bit(0) => exponent.numer().clone().into(),
                degree if degree.to_u8() == Some(2) => exponent.clone(),
                _ => return None,
            };
            factors.push((Base::minus_one(), of_minus_one));
        }
        for (integer, sign) in [(self.coefficient.numer(), 1), (self.coefficient.denom(), -1)] {
            let primes = factorize(integer.abs()).into_iter();
            factors.extend(primes.map(|(prime, count)| (prime, exponent * BigInt::from(i64::from(count) * sign))));
        }
        Self::new(BigRational::one(), factors.into_iter())
    }
}

fn factorize(mut rest: BigInt) -> Vec<(Base, u32)> {
    let mut factors = Vec::new();
    for divisor in 2..=LARGEST_TRIAL_DIVISOR {
        if rest.to_u32().is_some_and(|rest| rest < divisor * divisor) {
            break;
        }
        let mut count = 0;
        while (&rest % divisor).is_zero() {
            rest /= divisor;
            count += 1;
        }
        if count > 0 {
            factors.push((Base::Integer(divisor.into()), count));
        }
    }
    if !rest.is_one() {
        let exact_root = |degree| Some((rest.nth_root(degree), degree)).filter(|(root, _)| root.pow(degree) == rest);
        let (root, count) = [6, 4, 3, 2].into_iter().find_map(exact_root).unwrap_or((rest.clone(), 1));
        factors.push((Base::Integer(root), count));
    }
    factors
}
