//! Means and spreads, summed in order so that they repeat bit for bit.

pub fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0_usize), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / count as f64)
}

pub fn share(flags: impl Iterator<Item = bool>) -> Option<f64> {
    mean(flags.map(f64::from))
}

/// The sample standard deviation, which means nothing for fewer than two values.
pub fn deviation(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let (centre, count) = (mean(values.clone()).unwrap_or_default(), values.clone().count());
    (values.map(|value| (value - centre).powi(2)).sum::<f64>() / (count as f64 - 1.0)).sqrt()
}
