//! A reward computed by the user's own program, which reads and writes JSON lines.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Attempt;
use crate::console::excerpt;
use crate::error::bad_input;

const MAX_REPLY_BYTES: u64 = 1 << 20;
const POLL: Duration = Duration::from_millis(10);
/// How long a program has to exit by itself, once its input or output has closed.
const GRACE: Duration = Duration::from_secs(1);

/// An error from it ends the wait for the program.
pub type GoOn<'run> = &'run dyn Fn() -> Result<()>;

#[derive(Serialize)]
struct Request<'step> {
    id: usize,
    prompt: &'step str,
    completion: &'step str,
    truncated: bool,
    answer: Option<&'step str>,
    row: Option<&'step RawValue>,
}

#[derive(Deserialize)]
struct Reply {
    id: usize,
    reward: f64,
}

/// A thread serves each pipe, so neither side can block the other, however large the batch.
pub struct Program {
    label: String,
    child: Child,
    watchdog: Child,
    /// `None` closes its standard input.
    requests: Option<Sender<Vec<u8>>>,
    replies: Receiver<Vec<u8>>,
    /// Ids never repeat, so a surplus reply cannot pass for one of the next batch.
    next_id: usize,
    timeout: Duration,
}

impl Program {
    pub fn start(command: &[String], folder: &Path, timeout: Duration) -> Result<Self> {
        let label = command.join(" ");
        let folder = std::path::absolute(folder.join("."))?;
        // std leaves open whether `./reward.sh` is looked up before or after the change of folder.
        let program = if command[0].contains('/') { folder.join(&command[0]) } else { command[0].clone().into() };
        let mut child = Command::new(program)
            .args(&command[1..])
            .current_dir(&folder)
            .env("PYTHONUNBUFFERED", "1")
            // Ctrl-C then reaches only the trainer, which still has a checkpoint to save.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| {
                bad_input!("reward.command: cannot start {:?} in {}: {error}", command[0], folder.display())
            })?;

        let watchdog = start_watchdog(&child).context("cannot start /bin/sh, which watches over reward.command")?;

        let (input, output) = (child.stdin.take().expect("it is piped"), child.stdout.take().expect("it is piped"));
        let (requests, batches) = mpsc::channel();
        let (lines, replies) = mpsc::sync_channel(64);
        thread::spawn(move || write_batches(input, batches));
        thread::spawn(move || read_lines(output, lines));
        Ok(Self { label, child, watchdog, requests: Some(requests), replies, next_id: 0, timeout })
    }

    pub fn score(&mut self, attempts: &[Attempt], go_on: GoOn) -> Result<Vec<f64>> {
        let first_id = self.next_id;
        self.send(attempts)?;
        let rewards = self.collect(first_id, attempts.len(), go_on);
        go_on()?;
        rewards.map_err(|fault| anyhow!("the reward command `{}` {fault}", self.label))
    }

    fn send(&mut self, attempts: &[Attempt]) -> Result<()> {
        let mut batch = Vec::new();
        for &Attempt { problem, completion, truncated, .. } in attempts {
            let (answer, row) = (problem.answer.as_deref(), problem.row.as_deref());
            let request = Request { id: self.next_id, prompt: &problem.prompt, completion, truncated, answer, row };
            serde_json::to_writer(&mut batch, &request)?;
            batch.push(b'\n');
            self.next_id += 1;
        }
        if let Some(requests) = &self.requests {
            // If the program is gone, `collect` finds out why.
            requests.send(batch).ok();
        }
        Ok(())
    }

    fn collect(&mut self, first_id: usize, count: usize, go_on: GoOn) -> Result<Vec<f64>, String> {
        let deadline = Instant::now() + self.timeout;
        let mut rewards = vec![None; count];
        for received in 0..count {
            let line = self
                .next_line(deadline, go_on)
                .map_err(|fault| format!("{fault}, after {received} of {count} rewards"))?;
            let Reply { id, reward } = serde_json::from_slice(&line).map_err(|_| {
                format!(
                    "wrote {}, which is not {{\"id\": the id, \"reward\": a finite number}}. \
                     Other output belongs on standard error",
                    excerpt(String::from_utf8_lossy(&line).trim_end())
                )
            })?;
            match id.checked_sub(first_id).and_then(|index| rewards.get_mut(index)) {
                Some(slot @ None) => *slot = Some(reward),
                _ if id < self.next_id => return Err(format!("answered id {id} twice")),
                _ => return Err(format!("answered id {id}, which it was never sent")),
            }
        }
        Ok(rewards.into_iter().flatten().collect())
    }

    fn next_line(&mut self, deadline: Instant, go_on: GoOn) -> Result<Vec<u8>, String> {
        let ended = |status: Option<ExitStatus>| match status {
            Some(status) => format!("ended ({status})"),
            None => "closed its standard output".to_owned(),
        };
        while Instant::now() < deadline && go_on().is_ok() {
            match self.replies.recv_timeout(POLL) {
                Ok(line) => return Ok(line),
                Err(RecvTimeoutError::Disconnected) => return Err(ended(self.exit_within(GRACE))),
                // A worker that it started can hold the pipe open after its death.
                Err(RecvTimeoutError::Timeout) => {
                    if let Some(status) = self.exit_within(Duration::ZERO) {
                        return self.replies.recv_timeout(GRACE).map_err(|_| ended(Some(status)));
                    }
                }
            }
        }
        Err(format!("ran past reward.timeout_s = {} (does it flush each line?)", self.timeout.as_secs_f64()))
    }

    fn exit_within(&mut self, patience: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + patience;
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => thread::sleep(POLL),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.requests = None;
        self.exit_within(GRACE);
        // SAFETY: killpg touches no memory. The id is that of the group made for the child, and stays reserved for as
        // long as the group has a member.
        unsafe { libc::killpg(self.child.id() as libc::pid_t, libc::SIGKILL) };
        self.exit_within(GRACE);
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

fn write_batches(mut input: ChildStdin, batches: Receiver<Vec<u8>>) {
    batches.iter().try_for_each(|batch| input.write_all(&batch)).ok();
}

fn read_lines(output: ChildStdout, lines: SyncSender<Vec<u8>>) {
    let mut output = BufReader::new(output);
    loop {
        let mut line = Vec::new();
        let bytes = output.by_ref().take(MAX_REPLY_BYTES).read_until(b'\n', &mut line).unwrap_or(0);
        if bytes == 0 || lines.send(line).is_err() {
            return;
        }
    }
}
