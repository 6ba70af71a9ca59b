//! The order in which training visits the problems.

use super::problem::Problem;
use crate::random::draw;

/// The problem at `position` of the run. With `weights`, each entry of `data.train` has its share of the positions,
/// and epochs of its own.
pub fn problem_at(seed: u64, problems: &[Problem], weights: Option<&[f64]>, position: u64) -> usize {
    let Some(weights) = weights else { return problem_index(seed, problems.len(), position) };
    let (entry, turn) = entry_at(weights, position);
    let [start, end] = [entry, entry + 1].map(|entry| problems.partition_point(|problem| problem.entry < entry));
    start + problem_index(seed.wrapping_add(entry as u64), end - start, turn)
}

/// Whose turn it is, and how many that entry has had. The first takes its share of the positions, evenly spaced, and
/// the rest divide what is left in the same way. So every step has nearly the exact shares.
fn entry_at(weights: &[f64], mut position: u64) -> (usize, u64) {
    let sum: f64 = weights.iter().sum();
    let shares = weights.iter().map(|weight| (weight / sum * (1_u64 << 48) as f64).ceil() as u128);
    let mut left: u128 = shares.clone().sum();
    for (entry, share) in shares.enumerate() {
        let turns = |positions: u64| ((u128::from(positions) * share + left / 2) / left) as u64;
        if turns(position + 1) > turns(position) {
            return (entry, turns(position));
        }
        position -= turns(position);
        left -= share;
    }
    unreachable!("the last entry with a share takes every position that is left")
}

/// Each epoch visits every problem once, in an order of its own.
///
/// The shuffle is a Feistel network, repeated until it lands in range, so there is no state to build or restore.
fn problem_index(seed: u64, problems: usize, position: u64) -> usize {
    let problems = problems as u64;
    let epoch_seed = draw(seed, position / problems);
    let half_bits = (problems.ilog2() + 1).div_ceil(2);
    let mask = (1 << half_bits) - 1;
    let mut index = position % problems;
    loop {
        let (mut left, mut right) = (index >> half_bits, index & mask);
        for round in 0..8 {
            (left, right) = (right, left ^ (draw(draw(epoch_seed, round), right) & mask));
        }
        index = left << half_bits | right;
        if index < problems {
            return index as usize;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epoch(seed: u64, problems: usize, number: u64) -> Vec<usize> {
        (0..problems as u64).map(|place| problem_index(seed, problems, number * problems as u64 + place)).collect()
    }

    #[test]
    fn every_epoch_visits_every_problem_once() {
        for problems in [1, 2, 3, 4, 17, 64, 1000] {
            for number in 0..3 {
                let mut order = epoch(7, problems, number);
                order.sort_unstable();
                assert_eq!(order, (0..problems).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn each_entry_has_its_share_of_every_step_and_epochs_of_its_own() {
        let (sizes, weights) = ([7, 3, 100, 2, 5], [5.0, 0.0, 2.0, 3.0, 0.0]);
        let of_entry = |(entry, &size)| vec![Problem { entry, ..Problem::default() }; size];
        let problems: Vec<_> = sizes.iter().enumerate().flat_map(of_entry).collect();
        let order: Vec<_> = (0..1000).map(|position| problem_at(7, &problems, Some(&weights), position)).collect();
        for (entry, (size, weight)) in sizes.into_iter().zip(weights).enumerate() {
            let own = |order: &[usize]| Vec::from_iter(order.iter().copied().filter(|&at| problems[at].entry == entry));
            assert_eq!(own(&order).len(), 100 * weight as usize);
            assert!(order.windows(32).all(|step| (own(step).len() as f64 - 3.2 * weight).abs() < 2.0));
            for epoch in own(&order).chunks_exact(size) {
                assert_eq!(std::collections::HashSet::<_>::from_iter(epoch).len(), size);
            }
        }
    }

    #[test]
    fn the_order_depends_on_seed_and_epoch() {
        assert_ne!(epoch(7, 100, 0), epoch(7, 100, 1));
        assert_ne!(epoch(7, 100, 0), epoch(8, 100, 0));
        let from_first_half = epoch(7, 1000, 0)[..500].iter().filter(|&&index| index < 500).count();
        assert!((210..290).contains(&from_first_half), "a sorted file stays sorted: {from_first_half}");
    }
}
