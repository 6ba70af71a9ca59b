//! SIGINT and SIGTERM: the first asks the run to stop, and the second ends the process at once.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// The error that unwinds a run after a signal.
#[derive(Debug)]
pub struct Interrupted {
    signal: usize,
}

impl Interrupted {
    pub fn exit_code(&self) -> u8 {
        128 + self.signal as u8
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "stopped by {}", if self.signal == SIGINT as usize { "SIGINT" } else { "SIGTERM" })
    }
}

impl std::error::Error for Interrupted {}

/// Until a run calls `defer`, there is nothing to save, and the first signal too ends the process.
#[derive(Clone)]
pub struct Interrupt {
    exit_at_once: Arc<AtomicBool>,
    signal: Arc<AtomicUsize>,
}

impl Interrupt {
    pub fn listen() -> Result<Self> {
        let interrupt = Self { exit_at_once: Arc::new(AtomicBool::new(true)), signal: Arc::default() };
        for signal in [SIGINT, SIGTERM] {
            // Handlers run in this order, so a deferred signal sets the flag only for the next one.
            flag::register_conditional_shutdown(signal, 128 + signal, Arc::clone(&interrupt.exit_at_once))?;
            flag::register(signal, Arc::clone(&interrupt.exit_at_once))?;
            flag::register_usize(signal, Arc::clone(&interrupt.signal), signal as usize)?;
        }
        Ok(interrupt)
    }

    /// From now on the first signal only makes `check` fail.
    pub fn defer(&self) {
        self.exit_at_once.store(false, Ordering::SeqCst);
    }

    pub fn check(&self) -> Result<()> {
        match self.signal.load(Ordering::Relaxed) {
            0 => Ok(()),
            signal => Err(Interrupted { signal }.into()),
        }
    }
}
