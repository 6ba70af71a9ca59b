//! Complex floating-point numbers that carry a bound on their error, for what has no exact form.
//!
//! An operation gives `None` where rounding could hide a difference, so that a near miss is not taken for equal.

use std::f64::consts::{E, PI};

use num_complex::Complex64;

use super::budget::Budget;
use super::evaluate::Arithmetic;
use super::expression::{Constant, Function};

/// The relative error that one operation may add.
const ROUNDING: f64 = 8.0 * f64::EPSILON;
/// A value with a larger relative error than this equals nothing.
const LARGEST_ERROR: f64 = 1e-10;
/// A decimal with more significant digits could pass for the irrational number that it was rounded from.
const MOST_DIGITS: usize = 9;
/// A term must be this many times its sum's error, or a change in it might not show.
const VISIBLE: f64 = 1e3;
/// The factorial of any larger number overflows.
const LARGEST_COUNT: f64 = 170.0;

#[derive(Clone, Copy, Debug)]
pub struct Float {
    value: Complex64,
    error: f64,
}

impl Float {
    /// A part that is within the error of 0 is 0, so that `\sin \pi` is 0 and `e^{i \pi}` is real.
    fn new(value: Complex64, inherited_error: f64) -> Option<Self> {
        let error = inherited_error + ROUNDING * norm(value);
        let snapped = |part: f64| if part.abs() <= error { 0.0 } else { part };
        let sound = error.is_finite() && !norm(value).is_subnormal();
        sound.then(|| Self { value: Complex64::new(snapped(value.re), snapped(value.im)), error })
    }

    pub fn real(self) -> Option<f64> {
        self.is_real().then_some(self.value.re)
    }

    /// `None` if the errors are too large to tell.
    pub fn agrees_with(self, other: Self) -> Option<bool> {
        let error = self.error + other.error;
        if norm(self.value - other.value) > error || self.is_zero() != other.is_zero() {
            return Some(false);
        }
        let size = if self.is_zero() { 1.0 } else { norm(self.value) };
        (error <= LARGEST_ERROR * size).then_some(true)
    }

    fn is_zero(self) -> bool {
        self.value == Complex64::ZERO
    }

    fn whole(self) -> Option<f64> {
        let real = self.real()?;
        ((real - real.round()).abs() <= self.error && self.error < 1e-6).then(|| real.round())
    }

    fn count(self) -> Option<u32> {
        self.whole().filter(|count| (0.0..=LARGEST_COUNT).contains(count)).map(|count| count as u32)
    }

    /// The error of the result is how far it moves when the argument moves by its own error.
    fn map(self, function: impl Fn(Complex64) -> Complex64) -> Option<Self> {
        let value = function(self.value);
        Self::new(value, norm(function(self.value + self.error) - value))
    }

    /// For a function of the reals from -1 to 1, whose slope is infinite at both ends.
    fn map_unit_range(self, function: fn(f64) -> f64) -> Option<Self> {
        match self.whole() {
            Some(whole) => Self::new(function(whole).into(), 0.0),
            None => self.real().and(self.map(|value| function(value.re).into())),
        }
    }

    /// The product of `count` factors, each one less than the one before.
    fn falling(self, count: u32) -> Option<Self> {
        let factor = |step: u32| Self::new(self.value - f64::from(step), self.error);
        (0..count).try_fold(Self::from_ratio(1, 1)?, |product, step| product.times(&factor(step)?))
    }
}

impl Arithmetic for Float {
    fn from_decimal(digits: &str) -> Option<Self> {
        let significant = digits.trim_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count();
        let value: f64 = digits.parse().ok()?;
        let underflows = value == 0.0 && significant > 0;
        Self::new(value.into(), 0.0).filter(|_| significant <= MOST_DIGITS && !underflows)
    }

    fn from_ratio(above: i64, below: i64) -> Option<Self> {
        Self::new((above as f64 / below as f64).into(), 0.0)
    }

    fn constant(constant: Constant) -> Self {
        let value = match constant {
            Constant::Pi => PI.into(),
            Constant::E => E.into(),
            Constant::I => Complex64::I,
        };
        Self { value, error: ROUNDING * norm(value) }
    }

    fn plus(&self, other: &Self) -> Option<Self> {
        let sum = Self::new(self.value + other.value, self.error + other.error)?;
        let shows = |term: &Self| term.is_zero() || norm(term.value) > VISIBLE * sum.error;
        (shows(self) && shows(other)).then_some(sum)
    }

    fn times(&self, other: &Self) -> Option<Self> {
        let error = self.error * (norm(other.value) + other.error) + other.error * norm(self.value);
        let product = Self::new(self.value * other.value, error)?;
        (product.is_zero() == (self.is_zero() || other.is_zero())).then_some(product)
    }

    fn power(&self, exponent: &Self) -> Option<Self> {
        if self.is_zero() {
            return (exponent.real()? > 0.0).then_some(*self);
        }
        let is_odd_root = exponent.map(|value| value.inv()).and_then(Self::whole).is_some_and(|n| n % 2.0 != 0.0);
        if is_odd_root && self.real().is_some_and(|base| base < 0.0) {
            return self.map(|base| -base)?.power(exponent)?.map(|root| -root);
        }
        self.map(ln)?.times(exponent)?.map(exp).filter(|power| !power.is_zero())
    }

    fn call(function: Function, arguments: &[Self]) -> Option<Self> {
        let (&first, &last) = (arguments.first()?, arguments.last()?);
        match function {
            Function::Ln => first.map(ln),
            Function::Sin => first.map(sin),
            Function::Cos => first.map(cos),
            Function::Arcsin => first.map_unit_range(f64::asin),
            Function::Arccos => first.map_unit_range(f64::acos),
            Function::Arctan => first.real().and(first.map(|value| value.re.atan().into())),
            Function::Abs => Self::new(norm(first.value).into(), first.error),
            Function::Floor if first.error >= 1e-6 => None,
            Function::Floor => Self::new(first.whole().unwrap_or(first.real()?.floor()).into(), 0.0),
            Function::Max => Some(if first.real()? > last.real()? { first } else { last }),
            Function::Gcd => None,
            Function::Factorial => first.falling(first.count()?),
            Function::Binomial => {
                let count = last.count()?;
                first.falling(count)?.times(&last.falling(count)?.power(&Self::from_ratio(-1, 1)?)?)
            }
        }
    }

    fn is_real(&self) -> bool {
        self.value.im == 0.0
    }

    fn charged(_: &mut Budget, operation: impl FnOnce() -> Option<Self>) -> Option<Self> {
        operation()
    }
}

fn norm(z: Complex64) -> f64 {
    z.re.hypot(z.im)
}

fn ln(z: Complex64) -> Complex64 {
    Complex64::new(norm(z).ln(), z.im.atan2(z.re))
}

fn exp(z: Complex64) -> Complex64 {
    Complex64::new(z.im.cos(), z.im.sin()) * z.re.exp()
}

fn sin(z: Complex64) -> Complex64 {
    Complex64::new(z.re.sin() * z.im.cosh(), z.re.cos() * z.im.sinh())
}

fn cos(z: Complex64) -> Complex64 {
    Complex64::new(z.re.cos() * z.im.cosh(), -z.re.sin() * z.im.sinh())
}
