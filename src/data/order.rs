//! The order in which training visits the problems.

use crate::random::draw;

/// The problem at `position` of the run. Each epoch visits every problem once, in an order of its own.
///
/// The shuffle is a Feistel network, repeated until it lands in range, so there is no state to build or restore.
pub fn problem_index(seed: u64, problems: usize, position: u64) -> usize {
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
    fn the_order_depends_on_seed_and_epoch() {
        assert_ne!(epoch(7, 100, 0), epoch(7, 100, 1));
        assert_ne!(epoch(7, 100, 0), epoch(8, 100, 0));
        let from_first_half = epoch(7, 1000, 0)[..500].iter().filter(|&&index| index < 500).count();
        assert!((210..290).contains(&from_first_half), "a sorted file stays sorted: {from_first_half}");
    }
}
