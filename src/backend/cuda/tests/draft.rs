//! Rollouts with drafts, and the proposer against the host's.

use super::super::ops::{DecodeRow, DraftBuffers, Drafter, SampleBuffers};
use super::engine::{BF16_GAP, logprobs, prompts, scores_on};
use super::*;
use crate::backend::draft::{Corpus, Text};
use crate::backend::{Row, Sampling};
use crate::rollout::{self, Options, Request, Rollout, Script};

fn of_few_tokens(seed: u64, len: usize, kinds: u32) -> Vec<u32> {
    tokens(seed, len).iter().map(|token| token % kinds).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn the_card_proposes_what_the_host_does() {
    let setup = Setup { draft: 7, ..setup(configs()[0].clone()) };
    let prompts = [(1, 3), (40, 2), (600, 5), (9, 200)].map(|(len, kinds)| (of_few_tokens(1, len, kinds), kinds));
    let answers =
        prompts.each_ref().map(|&(_, kinds)| [0, 1, 30, 150, 90].map(|len| of_few_tokens(len as u64, len, kinds)));
    let finished = answers.each_ref().map(|answers| [&answers[4][..], &answers[3][20..]]);
    let mut rows = Vec::new();
    for (group, (prompt, _)) in prompts.iter().enumerate() {
        for (own, steps) in answers[group].iter().zip([16, 32, 3, 16, 1]) {
            let text = Some(Text { prompt, own, finished: &finished[group] });
            rows.push(Row { steps, text, ..Row::starting(Sampling::GREEDY, 0, 0) });
        }
    }
    for rig in Rig::each() {
        let sample = rig.gpu.carve(|carver| SampleBuffers::carve(carver, rows.len(), 203)).unwrap();
        let buffers = rig.gpu.carve(|carver| DraftBuffers::carve(carver, &setup, sample, 64)).unwrap();
        let (corpus, drafter) =
            (Corpus::new(&rows, buffers.corpus_capacity()).unwrap(), Drafter::new(&rig.compiler, 7));
        buffers.start_burst(&rig.gpu, &corpus).unwrap();
        let states: Vec<_> =
            rows.iter().map(|row| DecodeRow { steps_left: row.steps as u32, ..DecodeRow::default() }).collect();
        drafter.propose(&rig.gpu, rig.put(&states), buffers).unwrap();
        let expected: Vec<_> =
            rows.iter().enumerate().map(|(index, row)| corpus.propose(index, 7.min(row.steps - 1))).collect();
        assert!(expected.iter().any(|drafts| drafts.len() == 7) && expected.iter().any(Vec::is_empty));
        assert_eq!(drafter.read_drafts(&rig.gpu, rows.len(), buffers).unwrap(), expected);
    }
}

fn roll_out(backend: &mut dyn Backend, sampling: Sampling, scripts: Option<&[Script]>) -> Rollout {
    let prompts = prompts();
    let request = |(index, prompt)| Request { prompt, seeds: (100 * index as u64..).take(4).collect(), scripts };
    let requests: Vec<_> = prompts.iter().map(Vec::as_slice).enumerate().map(request).collect();
    let options = Options { max_tokens: 150, sampling, stop_ids: &[202], stop_text: None };
    rollout::generate(&mut *backend.engine(), &requests, &options, &mut |_| Ok(())).unwrap()
}

/// Answers that repeat a phrase with slips, so that drafts both hold and fail. One stops inside a draft's run.
fn scripts() -> [Script; 4] {
    [150, 97, 64, 131].map(|length| {
        let phrase = of_few_tokens(5, 11, 200);
        let slips = |at: usize| random::draw(length as u64, at as u64).is_multiple_of(9);
        let mut tokens: Vec<u32> = (0..length).map(|at| phrase[at % 11] + u32::from(slips(at))).collect();
        if length < 100 {
            tokens[length - 1] = 202;
        }
        Script { length, tokens }
    })
}

#[test]
#[ignore = "needs a GPU"]
fn accepted_and_rejected_drafts_leave_the_log_probs_of_plain_decoding() {
    let (scripts, checks) = (scripts(), Checks::default());
    for (index, config) in configs().into_iter().enumerate() {
        let kv = if index % 3 == 1 { KvFormat::Int8 } else { KvFormat::Native };
        let setup = Setup { draft: [7, 3, 15][index % 3], kv, ..setup(config) };
        for card in cards() {
            let what = format!("{:?}, hopper {}", setup.config.heads(), card.target.hopper);
            let [replayed, eager] = [256, 0].map(|max_graph_batch| {
                let mut gpu = on_gpu(&card, &Setup { max_graph_batch, ..setup.clone() }, &WEIGHTS);
                roll_out(&mut *gpu, Sampling::at(0.8), Some(&scripts))
            });
            checks.require(format!("{what}: graphs change bits"), replayed.groups == eager.groups);
            let as_scripted = |answers: &Vec<rollout::Answer>| {
                answers.iter().zip(&scripts).all(|(answer, script)| answer.sequence.tokens == script.tokens)
            };
            checks.require(format!("{what}: other tokens"), replayed.groups.iter().all(as_scripted));
            let per_pass = replayed.decoding.tokens_per_pass();
            checks.require(format!("{what}: {per_pass} tokens a pass"), (1.5..6.0).contains(&per_pass));
            let gap = mean_gap(&logprobs(&replayed), &scores_on(&mut *on_cpu(&setup, &WEIGHTS), &replayed, 0.8));
            checks.require(format!("{what}: a gap of {gap}"), gap < 1.5 * BF16_GAP);
        }
    }
}

/// Rounding differs with a pass's shape, and sooner or later moves a draw across a boundary. So this counts the tokens
/// up to there. A wrong draw would show at once.
#[test]
#[ignore = "needs a GPU"]
fn drafts_change_no_draw() {
    let sampling = Sampling { top_k: Some(2), ..Sampling::at(0.3) };
    for card in cards() {
        let [plain, drafted] = [0, 7].map(|draft| {
            let setup = Setup { draft, precision: Precision::Fp16, ..setup(configs()[0].clone()) };
            roll_out(&mut *on_gpu(&card, &setup, &WEIGHTS), sampling, None)
        });
        let pairs = plain.groups.iter().flatten().zip(drafted.groups.iter().flatten());
        let same = pairs.filter(|(plain, drafted)| plain.sequence.tokens == drafted.sequence.tokens).count();
        let per_pass = drafted.decoding.tokens_per_pass();
        assert!(same >= 8 && per_pass > 1.1, "{same} of 16 answers are the same, at {per_pass} tokens a pass");
        assert!(plain.groups.iter().all(|answers| answers[0].sequence != answers[1].sequence));
    }
}
