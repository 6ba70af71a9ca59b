use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use crate::common::jobs::{checkpoints, finish, read_until, reward_that_ends, run_until, signal};
use crate::common::{Project, binary, jobs};
use crate::{ANSWERS, paused_run, pausing_reward, project};

/// A reward that blocks in the second step, and ends with its input.
fn hanging_reward(project: &Project) -> &'static str {
    reward_that_ends(project, 1 + ANSWERS, "echo hanging >&2; cat >/dev/null; exit")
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
        let child = run_until(command, "hanging");
        signal(&child, name);
        assert_eq!(finish(child).says(&format!("stopped by SIG{name}")).code, Some(128 + number));
        assert_eq!(checkpoints(&project, name), ["step-000001"]);
    }
}

#[test]
fn signals_within_a_second_are_one() {
    let project = project();
    let child = paused_run(&project, &[]);
    // While it is stopped they all wait, and so arrive together however busy the machine is.
    ["STOP", "INT", "TERM", "CONT"].into_iter().for_each(|name| signal(&child, name));
    assert!(matches!(finish(child).says("Step 1 is saved").code, Some(130 | 143)));
    assert_eq!(checkpoints(&project, "run"), ["step-000001"]);
}

#[test]
fn a_later_sigint_exits_at_once_but_a_schedulers_repeat_does_not() {
    let project = project();
    let mut child = paused_run(&project, &[]);
    // Nothing reads this pipe, so the save blocks as it would on a slow disk.
    fs::create_dir_all(project.path("run/checkpoints/.partial")).unwrap();
    let pipe = project.path("run/checkpoints/.partial/weights.safetensors.partial");
    assert!(Command::new("mkfifo").arg(pipe).status().unwrap().success());
    signal(&child, "TERM");
    read_until(&mut child, "Saving step 1");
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
