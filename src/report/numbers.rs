//! Statistics of a column of metrics, and how values read.

/// Interpolates between the two nearest values.
pub fn quantile(values: &[f64], share: f64) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = share * sorted.len().checked_sub(1)? as f64;
    let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
    Some(below + (above - below) * position.fract())
}

/// Three significant digits, or the whole part where that is longer.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        size if !(1e-4..1e12).contains(&size) => format!("{value:.1e}"),
        size if size >= 999.5 => thousands(value),
        size => format!("{value:.*}", (2.0 - size.log10().floor()) as usize),
    }
}

pub fn thousands(value: f64) -> String {
    let digits = indicatif::HumanCount(value.abs().round() as u64);
    format!("{}{digits}", if value <= -0.5 { "-" } else { "" })
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub fn seconds(time: f64) -> String {
    match time {
        ..0.000_1 => format!("{:.0} µs", 1e6 * time),
        ..0.999_5 => format!("{} ms", number(1e3 * time)),
        ..120.0 => format!("{} s", number(time)),
        ..7200.0 => format!("{} min", number(time / 60.0)),
        _ => format!("{} h", number(time / 3600.0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(quantile(&[4.0, 1.0, 3.0, 2.0], 0.5), Some(2.5));
        assert_eq!(quantile(&Vec::from_iter((0..=100).map(f64::from)), 0.95), Some(95.0));
        assert_eq!(quantile(&[], 0.5), None);
    }

    #[test]
    fn numbers_keep_three_digits() {
        let shown = [0.0, 0.012_34, -0.5, 12.34, 999.4, -151_708.0, 1e-6].map(number);
        assert_eq!(shown, ["0", "0.0123", "-0.500", "12.3", "999", "-151,708", "1.0e-6"]);
        assert_eq!([2e-5, 0.0123, 4.35, 600.0].map(seconds), ["20 µs", "12.3 ms", "4.35 s", "10.0 min"]);
    }
}
