//! The slots that hold sequences' recurrent state.

use super::pages::Pool;

/// Unlike pages, a sequence needs just one however long it grows. A model without recurrent layers never runs out.
pub struct Slots {
    pool: Pool,
    pub free: usize,
}

impl Slots {
    pub fn new(slots: Option<usize>) -> Self {
        Self { pool: Pool::new(), free: slots.unwrap_or(usize::MAX) }
    }

    pub fn take(&mut self) -> u32 {
        self.free -= 1;
        self.pool.take()
    }

    pub fn give_back(&mut self, slot: u32) {
        self.free += 1;
        self.pool.give_back(&mut vec![slot]);
    }
}
