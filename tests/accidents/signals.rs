use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::Duration;

use crate::common::jobs::{checkpoints, finish, read_until, reward_that_ends, run_until, signal};
use crate::common::{Project, binary, jobs};
use crate::{ANSWERS, paused_run, pausing_reward, project};

/// A reward that blocks in the second step, and ends with its input.
fn hanging_reward(project: &Project) -> &'static str {
    reward_that_ends(project, 1 + ANSWERS, "echo hanging >&2; cat >/dev/null; exit")
}

/// A run that SIGTERM has asked to save, which blocks as on a slow disk until the pipe that is returned is read.
fn blocked_in_its_save(project: &Project) -> (Child, PathBuf) {
    let mut child = paused_run(project, &[]);
    fs::create_dir_all(project.path("run/checkpoints/.partial")).unwrap();
    let pipe = project.path("run/checkpoints/.partial/weights.safetensors.partial");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    signal(&child, "TERM");
    read_until(&mut child, "Saving step 1");
    (child, pipe)
}

#[test]
fn every_signal_that_ends_a_job_saves_it() {
    let project = project();
    for (name, number) in
        [("HUP", libc::SIGHUP), ("USR1", libc::SIGUSR1), ("USR2", libc::SIGUSR2), ("XCPU", libc::SIGXCPU)]
    {
        let mut command = jobs::job(&project, name, &[hanging_reward(&project)]);
        // SAFETY: `signal` is async-signal-safe. The tests themselves may be running under `nohup`.
        unsafe {
            std::os::unix::process::CommandExt::pre_exec(&mut command, || {
                libc::signal(libc::SIGHUP, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = run_until(command, "hanging");
        // A dropped ssh session takes standard error with it.
        let is_heard = name != "HUP";
        if !is_heard {
            drop(child.stderr.take());
        }
        signal(&child, name);
        let outcome = finish(child);
        assert_eq!(outcome.stderr.contains(&format!("stopped by SIG{name}")), is_heard, "{}", outcome.stderr);
        assert_eq!(outcome.code, Some(128 + number));
        assert_eq!(checkpoints(&project, name), ["step-000001"]);
    }
}

#[test]
fn signals_within_a_second_are_one() {
    // A busy machine can hold the repeat back for over a second, and then it rightly ends the run.
    let outlives_a_repeat = || {
        let project = project();
        let (child, pipe) = blocked_in_its_save(&project);
        sleep(Duration::from_millis(50));
        signal(&child, "TERM");
        // Should the run have died, nothing ever opens the other end.
        std::thread::spawn(|| fs::read(pipe));
        // A pipe cannot be synced, so a run that lives to finish the file says so.
        finish(child).stderr.contains("cannot save the checkpoint of step 1")
    };
    assert!((0..5).any(|_| outlives_a_repeat()));
}

#[test]
fn a_later_sigint_exits_at_once_but_a_schedulers_repeat_does_not() {
    let project = project();
    let (child, _) = blocked_in_its_save(&project);
    sleep(Duration::from_millis(1100));
    signal(&child, "XCPU");
    sleep(Duration::from_millis(100));
    signal(&child, "INT");
    assert_eq!(finish(child).code, Some(130));
    assert_eq!(checkpoints(&project, "run"), [".partial"]);
}

#[test]
fn under_nohup_a_hangup_changes_nothing() {
    let project = project();
    let mut command = Command::new("sh");
    command.args(["-c", r#"trap '' HUP; exec "$0" train --recipe recipe.toml --out run --set "$1""#]);
    command.arg(binary()).arg(pausing_reward(&project)).current_dir(project.path("."));
    let child = run_until(command, "paused");
    signal(&child, "HUP");
    project.write("go", "");
    finish(child).succeeds();
    assert_eq!(checkpoints(&project, "run"), ["step-000002"]);
}

#[test]
fn a_busy_reward_program_and_its_workers_end_with_the_run() {
    let project = project();
    let busy = reward_that_ends(&project, 1, "(echo busy >&2; sleep 60; echo outlived >&2) & wait; exit");
    for name in ["KILL", "TERM"] {
        let child = run_until(jobs::job(&project, name, &[busy]), "busy");
        signal(&child, name);
        // The worker holds standard error open, so this reads all that it ever writes.
        assert!(!finish(child).stderr.contains("outlived"));
    }
}
