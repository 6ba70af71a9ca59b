//! Exact numbers: sums of rationals times roots of integers, `i`, and powers of pi and `e`.

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{One, Signed, Zero};

use super::budget::Budget;
use super::evaluate::Arithmetic;
use super::expression::{Constant, Function};
use super::rational::{self, MAX_BITS};
use super::term::{Base, Radical, Term};

const MAX_PRODUCT_TERMS: usize = 64;
const MAX_POWER_OF_SUM: u8 = 16;
/// How many different square roots a divisor may hold.
const MAX_CONJUGATES: usize = 3;

/// Sorted terms, none zero. Different radicals are linearly independent over the rationals, so a number has only one
/// such form.
#[derive(Clone, Debug, PartialEq)]
pub struct Exact(Vec<Term>);

impl Exact {
    fn sum_of(mut terms: Vec<Term>) -> Option<Self> {
        terms.sort_by(|left, right| left.radical.cmp(&right.radical));
        terms.dedup_by(|next, kept| {
            let alike = next.radical == kept.radical;
            if alike {
                kept.coefficient = rational::sum(&kept.coefficient, &next.coefficient);
            }
            alike
        });
        terms.retain(|term| !term.coefficient.is_zero());
        Some(Self(terms)).filter(|sum| sum.bits() <= MAX_BITS)
    }

    fn from_rational(coefficient: BigRational) -> Option<Self> {
        Self::sum_of(vec![Term { coefficient, radical: Radical::new() }])
    }

    fn one() -> Self {
        Self(vec![Term { coefficient: BigRational::one(), radical: Radical::new() }])
    }

    fn rational(&self) -> Option<BigRational> {
        match self.0.as_slice() {
            [] => Some(BigRational::zero()),
            [term] if term.radical.is_empty() => Some(term.coefficient.clone()),
            _ => None,
        }
    }

    fn bits(&self) -> u64 {
        self.0.iter().map(Term::bits).sum()
    }

    /// Clears the square roots from a sum, one at a time, by multiplying with its conjugate.
    fn inverse(&self) -> Option<Self> {
        let (mut above, mut below) = (Self::one(), self.clone());
        for _ in 0..=MAX_CONJUGATES {
            if let [term] = below.0.as_slice() {
                return above.times(&Self(vec![term.power(&-BigRational::one())?]));
            }
            let (root, exponent) = below.0.iter().flat_map(|term| &term.radical).max()?;
            if !matches!(root, Base::Integer(_)) || *exponent != half() {
                return None;
            }
            let mut conjugate = below.clone();
            for term in conjugate.0.iter_mut().filter(|term| term.radical.contains_key(root)) {
                term.coefficient = -&term.coefficient;
            }
            (above, below) = (above.times(&conjugate)?, below.times(&conjugate)?);
        }
        None
    }
}

impl Arithmetic for Exact {
    fn from_decimal(digits: &str) -> Option<Self> {
        if digits.len() as u64 > MAX_BITS / 3 {
            return None;
        }
        Self::from_rational(match digits.split_once('.') {
            None => BigRational::from_integer(digits.parse().ok()?),
            Some((whole, decimals)) => {
                BigRational::new([whole, decimals].concat().parse().ok()?, BigInt::from(10).pow(decimals.len() as u32))
            }
        })
    }

    fn from_ratio(above: i64, below: i64) -> Option<Self> {
        Self::from_rational(BigRational::new(above.into(), below.into()))
    }

    fn constant(constant: Constant) -> Self {
        let factor = match constant {
            Constant::Pi => (Base::Pi, BigRational::one()),
            Constant::E => (Base::E, BigRational::one()),
            Constant::I => (Base::minus_one(), half()),
        };
        Self(vec![Term { coefficient: BigRational::one(), radical: Radical::from([factor]) }])
    }

    fn plus(&self, other: &Self) -> Option<Self> {
        Self::sum_of([self.0.as_slice(), &other.0].concat())
    }

    fn times(&self, other: &Self) -> Option<Self> {
        if self.0.len() * other.0.len() > MAX_PRODUCT_TERMS {
            return None;
        }
        let terms = self.0.iter().flat_map(|left| other.0.iter().map(|right| left.times(right)));
        Self::sum_of(terms.collect::<Option<_>>()?)
    }

    fn power(&self, exponent: &Self) -> Option<Self> {
        let exponent = exponent.rational().filter(|exponent| rational::bits(exponent) <= 64)?;
        match self.0.as_slice() {
            [] => exponent.is_positive().then(|| self.clone()),
            [term] => Self::sum_of(vec![term.power(&exponent)?]),
            _ => {
                let count = rational::count(&exponent.abs()).filter(|&count| count <= MAX_POWER_OF_SUM.into())?;
                let base = if exponent.is_negative() { self.inverse()? } else { self.clone() };
                (0..count).try_fold(Self::one(), |product, _| product.times(&base))
            }
        }
    }

    fn call(function: Function, arguments: &[Self]) -> Option<Self> {
        let (first, last) = (arguments.first()?.rational()?, arguments.last()?.rational()?);
        Self::from_rational(match function {
            Function::Abs => first.abs(),
            Function::Floor => first.floor(),
            Function::Max => first.max(last),
            Function::Gcd if first.is_integer() && last.is_integer() => {
                rational::gcd(first.to_integer(), last.to_integer()).into()
            }
            Function::Factorial => rational::factorial(&first)?,
            Function::Binomial => rational::binomial(&first, &last)?,
            _ => return None,
        })
    }

    fn is_real(&self) -> bool {
        self.0.iter().all(Term::is_real)
    }

    fn charged(budget: &mut Budget, operation: impl FnOnce() -> Option<Self>) -> Option<Self> {
        let result = budget.has_bits().then(operation)?;
        // An operation that failed may have worked up to the largest size first.
        budget.spend_bits(result.as_ref().map_or(MAX_BITS, Self::bits));
        result
    }
}

fn half() -> BigRational {
    BigRational::new_raw(1.into(), 2.into())
}
