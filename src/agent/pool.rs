//! The agent's processes, and which episodes each one plays.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};

use anyhow::Result;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Event;
use crate::workers::{self, Program, Workers};

/// Enough to single out a few episodes that each end their process, among a thousand.
const MOST_SPARES: usize = 64;

/// Each process has a slot. The first `workers` slots last the whole run. Later ones are spares, which replay the
/// episodes of a process that died, and last one rollout.
pub struct ProcessPool {
    program: Program,
    /// The first line of each process.
    greeting: Option<Value>,
    workers: usize,
    events: Sender<Event>,
    processes: BTreeMap<usize, Process>,
    next_serial: u64,
    /// The spare slots that this rollout has asked for.
    spares: usize,
}

struct Process {
    /// Tells it from earlier ones in its slot.
    serial: u64,
    /// The thread ends the process when this is dropped.
    input: Sender<Box<RawValue>>,
    thread: JoinHandle<()>,
    tickets: BTreeSet<u64>,
    /// An episode that timed out may still be running in it.
    is_stuck: bool,
}

impl ProcessPool {
    pub fn start(program: Program, greeting: Option<Value>, workers: usize, events: Sender<Event>) -> Result<Self> {
        let mut pool =
            Self { program, greeting, workers, events, processes: BTreeMap::new(), next_serial: 0, spares: 0 };
        (0..workers).try_for_each(|slot| pool.start_process(slot))?;
        Ok(pool)
    }

    fn start_process(&mut self, slot: usize) -> Result<()> {
        let worker = Workers::start(&self.program, 1)?;
        if let Some(greeting) = &self.greeting {
            worker.send(0, greeting)?;
        }
        let serial = self.next_serial;
        self.next_serial += 1;
        let (input, lines) = mpsc::channel();
        let events = self.events.clone();
        let thread = thread::spawn(move || relay(worker, serial, &lines, &events));
        self.processes.insert(slot, Process { serial, input, thread, tickets: BTreeSet::new(), is_stuck: false });
        Ok(())
    }

    /// Starts a process if the slot has none.
    pub fn assign(&mut self, slot: usize, ticket: u64, line: Box<RawValue>) -> Result<()> {
        if !self.processes.contains_key(&slot) {
            self.start_process(slot)?;
        }
        let process = self.processes.get_mut(&slot).expect("it was just started");
        process.tickets.insert(ticket);
        // If the process is gone, an event tells why.
        process.input.send(line).ok();
        Ok(())
    }

    pub fn release(&mut self, ticket: u64, timed_out: bool) {
        for process in self.processes.values_mut() {
            if process.tickets.remove(&ticket) {
                process.is_stuck |= timed_out;
            }
        }
    }

    /// After an `Exit`. Returns the tickets that the process still had.
    pub fn remove_exited(&mut self, serial: u64) -> Vec<u64> {
        let dead = self.processes.extract_if(.., |_, process| process.serial == serial);
        dead.flat_map(|(_, process)| process.tickets).collect()
    }

    /// Two unused slots, unless too many processes have died in this rollout.
    pub fn spare_slots(&mut self) -> Option<[usize; 2]> {
        let first = self.workers + self.spares;
        self.spares += 2;
        (self.spares <= MOST_SPARES).then_some([first, first + 1])
    }

    pub fn end_rollout(&mut self) {
        self.spares = 0;
        self.processes.retain(|&slot, process| slot < self.workers && !process.is_stuck);
    }
}

/// Passes `lines` to the process, and what it does to `events`, until the sender of `lines` is dropped.
fn relay(mut worker: Workers, serial: u64, lines: &Receiver<Box<RawValue>>, events: &Sender<Event>) {
    loop {
        match lines.try_recv() {
            Ok(line) => worker.send(0, &line).expect("a JSON value can be written"),
            Err(TryRecvError::Empty) => match worker.poll() {
                Some((_, workers::Event::Line(line))) => drop(events.send(Event::Line(line))),
                Some((_, workers::Event::Ended(how))) => drop(events.send(Event::Exit { serial, how })),
                None => {}
            },
            Err(TryRecvError::Disconnected) => return,
        }
    }
}

impl Drop for ProcessPool {
    fn drop(&mut self) {
        // All inputs close first, so that the processes end side by side.
        let threads: Vec<_> = std::mem::take(&mut self.processes).into_values().map(|process| process.thread).collect();
        for thread in threads {
            thread.join().ok();
        }
    }
}
