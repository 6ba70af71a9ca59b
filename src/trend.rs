//! Whether a noisy metric has moved.

pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trend {
    Rising,
    Flat,
    Falling,
}

impl Trend {
    /// A change counts once it passes two standard errors. Under three values a side say nothing.
    pub fn between(early: &[f64], late: &[f64]) -> Option<Self> {
        let with_variance = |values: &[f64]| {
            let (centre, count) = (mean(values).filter(|_| values.len() >= 3)?, values.len() as f64);
            Some((centre, values.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / (count - 1.0) / count))
        };
        let ((before, early_variance), (after, late_variance)) = (with_variance(early)?, with_variance(late)?);
        let noise = 2.0 * (early_variance + late_variance).sqrt() + 1e-9 * before.abs();
        Some(match after - before {
            change if change > noise => Self::Rising,
            change if change < -noise => Self::Falling,
            _ => Self::Flat,
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Rising => "rising",
            Self::Flat => "flat",
            Self::Falling => "falling",
        }
    }
}

#[test]
fn a_change_within_the_noise_is_flat() {
    assert_eq!(Trend::between(&[0.1, 0.5, 0.3], &[0.2, 0.6, 0.4]), Some(Trend::Flat));
    assert_eq!(Trend::between(&[0.29, 0.31, 0.3], &[0.39, 0.41, 0.4]), Some(Trend::Rising));
    assert_eq!(Trend::between(&[0.35; 3], &[0.35; 7]), Some(Trend::Flat));
    assert_eq!(Trend::between(&[0.1], &[0.9]), None);
}
