//! Processes that read and write JSON lines, and that never outlive this one.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::error::bad_input;

const MAX_LINE_BYTES: usize = 16 << 20;
const LINES_AHEAD: usize = 256;
const POLL: Duration = Duration::from_millis(10);
/// How long a process has to exit by itself, once its input or output has closed.
const GRACE: Duration = Duration::from_secs(1);

/// How a worker is started.
#[derive(Clone, Debug)]
pub struct Program {
    /// The recipe's key that names it.
    pub key: &'static str,
    pub command: Vec<String>,
    pub folder: PathBuf,
    pub environment: Vec<(&'static str, String)>,
}

impl Program {
    pub fn new(key: &'static str, command: &[String], folder: &Path) -> Self {
        Self { key, command: command.to_vec(), folder: folder.into(), environment: Vec::new() }
    }

    fn spawn(&self) -> Result<Child> {
        let (name, folder) = (&self.command[0], std::path::absolute(self.folder.join("."))?);
        // std leaves open whether `./reward.sh` is looked up before or after the change of folder.
        let executable = if name.contains('/') { folder.join(name) } else { name.into() };
        Command::new(executable)
            .args(&self.command[1..])
            .current_dir(&folder)
            .env("PYTHONUNBUFFERED", "1")
            .envs(self.environment.iter().cloned())
            // Ctrl-C then reaches only the trainer, which still has a checkpoint to save.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| bad_input!("{}: cannot start {name:?} in {}: {error}", self.key, folder.display()))
    }
}

pub enum Event {
    Line(Vec<u8>),
    /// How, as in "ended (exit status: 3)". It comes once, after the worker's last line.
    Ended(String),
}

/// A worker's line, or `None` at the end of its output.
type Output = (usize, Option<Vec<u8>>);

/// Copies of one program. A thread serves each pipe, so neither side can block the other.
pub struct Workers {
    processes: Vec<Process>,
    output: Receiver<Output>,
}

impl Workers {
    pub fn start(program: &Program, count: usize) -> Result<Self> {
        let (lines, output) = mpsc::sync_channel(LINES_AHEAD);
        let processes = (0..count).map(|worker| Process::start(program, worker, lines.clone()));
        Ok(Self { processes: processes.collect::<Result<_>>()?, output })
    }

    /// Never waits. If the worker is gone, `poll` tells why.
    pub fn send(&self, worker: usize, message: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        if let Some(input) = &self.processes[worker].input {
            input.send(line).ok();
        }
        Ok(())
    }

    /// What some worker did next. It waits for a moment only, so that the caller can look out for signals.
    pub fn poll(&mut self) -> Option<(usize, Event)> {
        self.poll_for(POLL)
    }

    pub fn poll_for(&mut self, patience: Duration) -> Option<(usize, Event)> {
        let worker = match self.output.recv_timeout(patience) {
            Ok((worker, Some(line))) => return Some((worker, Event::Line(line))),
            Ok((worker, None)) => worker,
            Err(_) => self.processes.iter_mut().position(Process::died_unnoticed)?,
        };
        let process = &mut self.processes[worker];
        if std::mem::replace(&mut process.is_reported, true) {
            return None;
        }
        let how = match process.exit_by(Instant::now() + GRACE) {
            Some(status) => format!("ended ({status})"),
            None => "closed its standard output".to_owned(),
        };
        Some((worker, Event::Ended(how)))
    }

    /// Closes every worker's input, and waits so long for them to exit. Returns whether all did, with success.
    pub fn close(&mut self, patience: Duration) -> bool {
        self.processes.iter_mut().for_each(|process| process.input = None);
        let deadline = Instant::now() + patience;
        let statuses: Vec<_> = self.processes.iter_mut().map(|process| process.exit_by(deadline)).collect();
        statuses.iter().all(|status| status.is_some_and(|status| status.success()))
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.close(GRACE);
    }
}

struct Process {
    child: Child,
    watchdog: Child,
    /// `None` closes its standard input.
    input: Option<Sender<Vec<u8>>>,
    found_dead_at: Option<Instant>,
    is_reported: bool,
}

impl Process {
    fn start(program: &Program, worker: usize, lines: SyncSender<Output>) -> Result<Self> {
        let mut child = program.spawn()?;
        let watchdog =
            start_watchdog(&child).with_context(|| format!("cannot start /bin/sh to watch over {}", program.key))?;
        let (stdin, stdout) = (child.stdin.take().expect("it is piped"), child.stdout.take().expect("it is piped"));
        let (input, messages) = mpsc::channel();
        thread::spawn(move || write_lines(stdin, messages));
        thread::spawn(move || read_lines(stdout, worker, lines));
        Ok(Self { child, watchdog, input: Some(input), found_dead_at: None, is_reported: false })
    }

    /// A process that it started can hold the pipe open after its death.
    fn died_unnoticed(&mut self) -> bool {
        !self.is_reported
            && self.exit_by(Instant::now()).is_some()
            && self.found_dead_at.get_or_insert_with(Instant::now).elapsed() > GRACE
    }

    fn exit_by(&mut self, deadline: Instant) -> Option<ExitStatus> {
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => thread::sleep(POLL),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // SAFETY: killpg touches no memory. The id is that of the group made for the child, and stays reserved for as
        // long as the group has a member.
        unsafe { libc::killpg(self.child.id() as libc::pid_t, libc::SIGKILL) };
        self.exit_by(Instant::now() + GRACE);
        self.watchdog.wait().ok();
    }
}

/// A shell in the program's process group, which kills that group when its input closes. The kernel closes it however
/// this process ends, even by SIGKILL, and a program that is busy would not notice that its own input has closed.
fn start_watchdog(program: &Child) -> std::io::Result<Child> {
    Command::new("/bin/sh")
        .args(["-c", "trap '' HUP INT TERM USR1 USR2; read -r line; kill -s KILL 0"])
        .process_group(program.id() as libc::pid_t)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
}

fn write_lines(mut stdin: ChildStdin, lines: Receiver<Vec<u8>>) {
    lines.iter().try_for_each(|line| stdin.write_all(&line)).ok();
}

fn read_lines(stdout: ChildStdout, worker: usize, lines: SyncSender<Output>) {
    let mut stdout = BufReader::new(stdout);
    loop {
        let mut line = Vec::new();
        let bytes = stdout.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line).unwrap_or(0);
        if bytes == 0 || lines.send((worker, Some(line))).is_err() || bytes == MAX_LINE_BYTES {
            break;
        }
    }
    lines.send((worker, None)).ok();
}
