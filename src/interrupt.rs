//! Signals: the first asks the run to save and stop, and a later SIGINT or SIGTERM ends the process at once.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
use signal_hook::low_level;

/// What terminals, schedulers and resource limits send to end a job, or to warn of its end.
const SIGNALS: [i32; 6] = [SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU];
/// Signals this close together are one request: `timeout` signals its child, and then the child's whole group.
const SAME_REQUEST_MS: u64 = 1000;

/// The error that unwinds a run after a signal.
#[derive(Debug)]
pub struct Interrupted {
    signal: i32,
}

impl Interrupted {
    pub fn exit_code(&self) -> u8 {
        128 + self.signal as u8
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "stopped by {}", low_level::signal_name(self.signal).unwrap_or("a signal"))
    }
}

impl std::error::Error for Interrupted {}

/// Until a run calls `defer`, there is nothing to save, and the first signal too ends the process.
#[derive(Clone)]
pub struct Interrupt(Arc<Shared>);

struct Shared {
    start: Instant,
    deferred: AtomicBool,
    /// The first signal, or 0.
    signal: AtomicI32,
    /// When that came, since `start`.
    first_at_ms: AtomicU64,
}

impl Interrupt {
    pub fn listen() -> Result<Self> {
        let shared = Arc::new(Shared {
            start: Instant::now(),
            deferred: AtomicBool::new(false),
            signal: AtomicI32::new(0),
            first_at_ms: AtomicU64::new(u64::MAX),
        });
        for signal in SIGNALS {
            // `nohup` asks for the run to outlive its terminal.
            if signal == SIGHUP && is_ignored(signal) {
                continue;
            }
            let shared = Arc::clone(&shared);
            // SAFETY: the handler uses only atomics, `clock_gettime` and `_exit`, which are async-signal-safe.
            unsafe { low_level::register(signal, move || shared.receive(signal)) }?;
        }
        Ok(Self(shared))
    }

    /// From now on the first signal only makes `check` fail.
    pub fn defer(&self) {
        self.0.deferred.store(true, SeqCst);
    }

    pub fn check(&self) -> Result<()> {
        match self.0.signal.load(SeqCst) {
            0 => Ok(()),
            signal => Err(Interrupted { signal }.into()),
        }
    }
}

impl Shared {
    fn receive(&self, signal: i32) {
        let now_ms = self.start.elapsed().as_millis() as u64;
        let first_at_ms = self.first_at_ms.fetch_min(now_ms, SeqCst);
        // The others repeat with nobody asking for haste: SIGXCPU comes again for every second of processor time.
        let insists = matches!(signal, SIGINT | SIGTERM) && now_ms.saturating_sub(first_at_ms) > SAME_REQUEST_MS;
        if insists || !self.deferred.load(SeqCst) {
            low_level::exit(128 + signal);
        }
        let _ = self.signal.compare_exchange(0, signal, SeqCst, SeqCst);
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}
