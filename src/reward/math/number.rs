//! Exact real numbers: sums of rationals times roots of integers and powers of pi.
//!
//! An operation gives `None` where its result is undefined, of another kind, or too large.

use std::collections::BTreeMap;

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{One, Signed, ToPrimitive, Zero};

/// Factors above this are not looked for. Missing one can only make equal roots look different, never the reverse.
const LARGEST_TRIAL_DIVISOR: u32 = 1000;
/// What a term counts for besides its digits, so that the size limit also limits the number of terms.
const TERM_BITS: u64 = 64;
const MAX_PRODUCT_TERMS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Base {
    Pi,
    Prime(BigInt),
}

/// A product of bases, each with its exponent. A prime's is between 0 and 1; none is 0.
type Radical = BTreeMap<Base, BigRational>;

/// Each radical with its coefficient, sorted, none zero. Different radicals are linearly independent over the
/// rationals, so a number has only one such form.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Number(Vec<(Radical, BigRational)>);

impl Number {
    pub const MAX_BITS: u64 = 8192;

    pub fn from_decimal(digits: &str) -> Option<Self> {
        if digits.len() as u64 > Self::MAX_BITS / 3 {
            return None;
        }
        let value = match digits.split_once('.') {
            None => BigRational::from_integer(digits.parse().ok()?),
            Some((whole, decimals)) => {
                BigRational::new([whole, decimals].concat().parse().ok()?, BigInt::from(10).pow(decimals.len() as u32))
            }
        };
        Self::sum_of(vec![(Radical::new(), value)])
    }

    pub fn pi() -> Self {
        Self(vec![(Radical::from([(Base::Pi, BigRational::one())]), BigRational::one())])
    }

    fn one() -> Self {
        Self(vec![(Radical::new(), BigRational::one())])
    }

    pub fn bits(&self) -> u64 {
        let factor_bits = |(base, exponent): (&Base, &BigRational)| match base {
            Base::Pi => TERM_BITS + bits(exponent),
            Base::Prime(prime) => TERM_BITS + bits(exponent) + prime.bits(),
        };
        let terms = self.0.iter().map(|(radical, value)| bits(value) + radical.iter().map(factor_bits).sum::<u64>());
        terms.map(|bits| TERM_BITS + bits).sum::<u64>().max(TERM_BITS)
    }

    pub fn negated(self) -> Self {
        Self(self.0.into_iter().map(|(radical, value)| (radical, -value)).collect())
    }

    pub fn plus(&self, other: &Self) -> Option<Self> {
        Self::sum_of([self.0.as_slice(), &other.0].concat())
    }

    pub fn times(&self, other: &Self) -> Option<Self> {
        if self.0.len() * other.0.len() > MAX_PRODUCT_TERMS {
            return None;
        }
        let pairs = self.0.iter().flat_map(|left| other.0.iter().map(move |right| (left, right)));
        let terms =
            pairs.map(|(left, right)| term(&left.1 * &right.1, left.0.clone().into_iter().chain(right.0.clone())));
        Self::sum_of(terms.collect::<Option<_>>()?)
    }

    /// Clears the square roots from a sum, one prime at a time, by multiplying with its conjugate.
    pub fn inverse(&self) -> Option<Self> {
        let (mut above, mut below) = (Self::one(), self.clone());
        for _ in 0..4 {
            if below.0.len() < 2 {
                return above.times(&below.power(&Self::one().negated())?);
            }
            let prime = below.0.iter().flat_map(|(radical, _)| radical.keys()).max()?;
            let flipped = below.0.iter().map(|(radical, value)| {
                (radical.clone(), if radical.contains_key(prime) { -value } else { value.clone() })
            });
            let conjugate = Self(flipped.collect());
            (above, below) = (above.times(&conjugate)?, below.times(&conjugate)?);
        }
        None
    }

    pub fn power(&self, exponent: &Self) -> Option<Self> {
        let exponent = match exponent.0.as_slice() {
            [] => return (!self.0.is_empty()).then(Self::one),
            [(radical, exponent)] if radical.is_empty() && bits(exponent) <= 64 => exponent,
            _ => return None,
        };
        match self.0.as_slice() {
            [] => exponent.is_positive().then(|| self.clone()),
            [(radical, value)] => Self::sum_of(vec![term_power(radical, value, exponent)?]),
            _ => {
                let count =
                    exponent.to_integer().abs().to_u8().filter(|&count| exponent.is_integer() && count <= 16)?;
                let base = if exponent.is_negative() { self.inverse()? } else { self.clone() };
                (0..count).try_fold(Self::one(), |product, _| product.times(&base))
            }
        }
    }

    fn sum_of(mut terms: Vec<(Radical, BigRational)>) -> Option<Self> {
        terms.sort_by(|left, right| left.0.cmp(&right.0));
        terms.dedup_by(|next, kept| {
            let alike = next.0 == kept.0;
            if alike {
                kept.1 += &next.1;
            }
            alike
        });
        terms.retain(|(_, value)| !value.is_zero());
        Some(Self(terms)).filter(|sum| sum.bits() <= Self::MAX_BITS)
    }
}

fn bits(value: &BigRational) -> u64 {
    value.numer().bits() + value.denom().bits()
}

/// Gathers equal bases, and moves whole powers of primes into the coefficient.
fn term(mut value: BigRational, factors: impl Iterator<Item = (Base, BigRational)>) -> Option<(Radical, BigRational)> {
    let mut radical = Radical::new();
    for (base, exponent) in factors {
        *radical.entry(base).or_default() += exponent;
    }
    for (base, exponent) in &mut radical {
        if let Base::Prime(prime) = base {
            let whole = exponent.floor();
            value *= whole_power(&prime.clone().into(), whole.numer())?;
            *exponent -= whole;
            if bits(&value) > 2 * Number::MAX_BITS {
                return None;
            }
        }
    }
    radical.retain(|_, exponent| !exponent.is_zero());
    Some((radical, value))
}

fn term_power(radical: &Radical, value: &BigRational, exponent: &BigRational) -> Option<(Radical, BigRational)> {
    let raised = radical.iter().map(|(base, own)| (base.clone(), own * exponent));
    if exponent.is_integer() {
        return term(whole_power(value, exponent.numer())?, raised);
    }
    if value.is_negative() && !exponent.denom().bit(0) {
        return None;
    }
    let sign = if value.is_negative() && exponent.numer().bit(0) { -BigRational::one() } else { BigRational::one() };
    let above =
        factorize(value.numer().abs()).into_iter().map(|(prime, count)| (prime, exponent * BigInt::from(count)));
    let below =
        factorize(value.denom().clone()).into_iter().map(|(prime, count)| (prime, -exponent * BigInt::from(count)));
    term(sign, raised.chain(above).chain(below))
}

/// Checks the size first, so a tower of powers fails at once.
fn whole_power(value: &BigRational, exponent: &BigInt) -> Option<BigRational> {
    let exponent = exponent.to_i32()?;
    ((bits(value) - 2) * u64::from(exponent.unsigned_abs()) <= Number::MAX_BITS).then(|| value.pow(exponent))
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
            factors.push((Base::Prime(divisor.into()), count));
        }
    }
    if !rest.is_one() {
        let exact_root = |degree| Some((rest.nth_root(degree), degree)).filter(|(root, _)| root.pow(degree) == rest);
        let (root, count) = [6, 4, 3, 2].into_iter().find_map(exact_root).unwrap_or((rest.clone(), 1));
        factors.push((Base::Prime(root), count));
    }
    factors
}
