//! Where a run stands.

use serde::{Deserialize, Serialize};

use super::optimizer::LossScale;

/// With the weights and Adam's moments, all that the next step depends on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// Whole steps so far.
    pub step: u64,
    pub prompts_drawn: u64,
    /// Adam updates that were applied.
    pub updates: u64,
    /// The newest updates whose gradient was not finite.
    pub skipped_in_a_row: u32,
    pub loss_scale: LossScale,
}
