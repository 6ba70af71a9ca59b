//! Comparisons that bound each element, reject NaN, and let a test report all of its failures at once.

use std::fmt::{Debug, Display};
use std::sync::Mutex;

use crate::backend::Precision;

/// The most that one rounding to the nearest costs, as a share of the value: the unit roundoff.
pub const BF16_ROUNDING: f32 = 1.0 / (1 << 8) as f32;
pub const FP16_ROUNDING: f32 = 1.0 / (1 << 11) as f32;
pub const F32_ROUNDING: f32 = 1.0 / (1 << 24) as f32;
/// Allows a short f32 computation, with the approximate exponentials and roots, on the card and in the reference.
pub const F32_ARITHMETIC: f32 = 64.0 * F32_ROUNDING;
/// Independent roundings add up to at most this many times the root of the sum of their squared bounds. One rounding's
/// standard deviation is its bound over the root of 3, so this is 7 deviations of the sum.
pub const INDEPENDENT_ROUNDINGS: f32 = 4.0;

/// The most that rounding `value` to 16 bits costs.
pub fn half_rounding(precision: Precision, value: f32) -> f32 {
    const SMALLEST_NORMAL_FP16: f32 = 1.0 / (1 << 14) as f32;
    match precision {
        Precision::Bf16 => BF16_ROUNDING * value.abs(),
        Precision::Fp16 => FP16_ROUNDING * value.abs().max(SMALLEST_NORMAL_FP16),
    }
}

pub fn l2_norm(values: &[f32]) -> f32 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32
}

pub fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// Collects failures, and panics with all of them when it is dropped. `--nocapture` also shows the tightest pass.
#[derive(Default)]
pub struct Checks {
    failures: Mutex<Vec<String>>,
    /// The largest share of a bound that passed, and where.
    tightest: Mutex<(f32, String)>,
}

impl Checks {
    const SHOWN_FAILURES: usize = 60;

    pub fn require(&self, what: impl Display, holds: bool) {
        if !holds {
            self.failures.lock().unwrap().push(what.to_string());
        }
    }

    /// Floats are compared as bits by `same_bits`.
    pub fn equal<T: PartialEq + Debug>(&self, what: impl Display, actual: &[T], expected: &[T]) {
        assert_eq!(actual.len(), expected.len(), "{what}");
        let mut differing = (0..actual.len()).filter(|&at| actual[at] != expected[at]);
        let Some(first) = differing.next() else { return };
        let (count, len) = (1 + differing.count(), actual.len());
        let example = format!("[{first}] is {:#x?} for {:#x?}", actual[first], expected[first]);
        self.require(format!("{what}: {count} of {len} differ; {example}"), false);
    }

    pub fn same_bits(&self, what: impl Display, actual: &[f32], expected: &[f32]) {
        self.equal::<u32>(what, bytemuck::cast_slice(actual), bytemuck::cast_slice(expected));
    }

    /// Element `at` may be off by `bound(at)`.
    pub fn within(&self, what: impl Display, actual: &[f32], expected: &[f32], bound: impl Fn(usize) -> f32) {
        assert!(actual.len() == expected.len() && !actual.is_empty(), "{what}: the lengths differ, or are 0");
        let (mut worst, mut worst_share, mut over) = (0, 0.0, 0);
        for at in 0..actual.len() {
            let share = share_of_bound((actual[at] - expected[at]).abs(), bound(at));
            over += usize::from(share > 1.0);
            if share > worst_share {
                (worst, worst_share) = (at, share);
            }
        }
        let (len, actual, expected) = (actual.len(), actual[worst], expected[worst]);
        let line = format!("{what}: {over} of {len} are off; the worst, [{worst}], is {actual} for {expected}");
        self.record(worst_share, line);
    }

    /// For a short f32 computation whose result is then rounded with the unit roundoff `rounding`. A sum may cancel,
    /// so the f32 errors scale with the largest value.
    pub fn rounded(&self, what: impl Display, actual: &[f32], expected: &[f32], rounding: f32) {
        let arithmetic = F32_ARITHMETIC * largest_magnitude(expected);
        self.within(what, actual, expected, |at| rounding * expected[at].abs() + arithmetic);
    }

    /// Bounds the error's norm, as a share of that of `expected`. This sees a small error in every element, which
    /// bounds on single elements let pass.
    pub fn in_norm(&self, what: impl Display, actual: &[f32], expected: &[f32], tolerance: f32) {
        assert_eq!(actual.len(), expected.len(), "{what}");
        let errors: Vec<f32> = actual.iter().zip(expected).map(|(actual, expected)| actual - expected).collect();
        let (error, norm) = (l2_norm(&errors), l2_norm(expected));
        self.record(share_of_bound(error, tolerance * norm), format!("{what}: the error's norm is {error} in {norm}"));
    }

    /// For a whole pass, whose many roundings cannot be followed one by one. `tolerance` bounds the error's norm. One
    /// element may be off by that share of the largest value, and by as many deviations as the worst of many is.
    pub fn close(&self, what: impl Display, actual: &[f32], expected: &[f32], tolerance: f32) {
        let rms = l2_norm(expected) / (expected.len() as f32).sqrt();
        let bound = tolerance * (largest_magnitude(expected) + INDEPENDENT_ROUNDINGS * rms);
        self.in_norm(&what, actual, expected, tolerance);
        self.within(&what, actual, expected, |_| bound);
    }

    fn record(&self, share: f32, line: String) {
        let line = format!("{line}, at {share:.3} of its bound");
        if share > 1.0 {
            return self.require(line, false);
        }
        let mut tightest = self.tightest.lock().unwrap();
        if share > tightest.0 {
            *tightest = (share, line);
        }
    }
}

/// Infinite where the error is NaN, or the bound is not finite.
fn share_of_bound(error: f32, bound: f32) -> f32 {
    if error.is_nan() || !bound.is_finite() || bound < 0.0 {
        f32::INFINITY
    } else if error == 0.0 {
        0.0
    } else {
        error / bound
    }
}

impl Drop for Checks {
    fn drop(&mut self) {
        if let Ok((share, line)) = self.tightest.get_mut()
            && *share > 0.0
        {
            println!("tightest pass: {line}");
        }
        let Ok(failures) = self.failures.get_mut() else { return };
        if failures.is_empty() {
            return;
        }
        let shown = failures[..failures.len().min(Self::SHOWN_FAILURES)].join("\n");
        let report = format!("{} checks failed:\n{shown}", failures.len());
        if std::thread::panicking() { eprintln!("{report}") } else { panic!("{report}") }
    }
}

#[test]
#[should_panic(expected = "3 checks failed:\n\
    one element: 1 of 10000 are off; the worst, [7], is 0.9375 for 1, at 1.600 of its bound\n\
    NaN: 1 of 2 are off; the worst, [1], is NaN for 1, at inf of its bound\n\
    sign: 1 of 1 differ")]
fn one_wrong_element_or_nan_fails_and_every_failure_is_reported() {
    let (checks, mut values) = (Checks::default(), [1.0; 10_000]);
    values[7] = 0.9375;
    checks.close("one element", &values, &[1.0; 10_000], 2.0 * BF16_ROUNDING);
    checks.rounded("sound", &[1.003, 0.0], &[1.0, 0.0], BF16_ROUNDING);
    checks.within("NaN", &[1.0, f32::NAN], &[1.0, 1.0], |_| f32::MAX);
    checks.same_bits("sign", &[-0.0], &[0.0]);
}
