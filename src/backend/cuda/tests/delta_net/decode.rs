//! Bursts of decode steps, with the appends around them.

use super::super::flat;
use super::super::rig::POISON;
use super::reference::Memory;
use super::*;
use crate::backend::cuda::ops::{
    Chunked, DecodeBatch, DecodeRow, DeltaDecode, DeltaLayer, DeltaNet, DeltaPass, DeltaRows, Fed, SlotSpan, StatePool,
    logits_stride,
};
use crate::backend::cuda::runtime::{Buffer, Carver};
use crate::backend::cuda::waves::Waves;
use crate::backend::{Append, BURST_STEPS, KvCache, Paged};

const MOST_ROWS: usize = 80;

/// A sequence, with what the recurrence remembers of it.
#[derive(Clone)]
struct Answer {
    cache: KvCache<'static>,
    memory: Memory,
}

impl Answer {
    fn new(slot: u32) -> Self {
        Self {
            cache: KvCache { own: Paged { slot, ..Paged::default() }, ..KvCache::default() },
            memory: Memory::empty(),
        }
    }

    fn fork(&self, slot: u32) -> Self {
        Self { cache: KvCache { prefix: self.cache.own, ..Self::new(slot).cache }, memory: self.memory.clone() }
    }

    /// Returns the outputs that `projected` should give.
    fn feed(&mut self, projected: &[f32]) -> Vec<f32> {
        let rows = tensor(projected).reshape(((), SPEC.projected_width())).unwrap();
        self.cache = self.cache.advanced(projected.len() / SPEC.projected_width());
        flat(&self.memory.feed(&rows, &weights().map(|values| tensor(&values))).unwrap())
    }
}

/// The second of two layers, whose memory starts as NaN. It collects all outputs beside those that are expected.
struct Stage<'a> {
    rig: &'a Rig,
    scan: DeltaNet,
    decode: DeltaDecode,
    pool: StatePool,
    layer: DeltaLayer,
    rows: DeltaRows,
    room: Chunked,
    seed: u64,
    actual: Vec<f32>,
    expected: Vec<f32>,
}

impl<'a> Stage<'a> {
    fn new(rig: &'a Rig, draft: usize) -> Self {
        let carve = |carver: &mut Carver| {
            let rows = DeltaRows::carve(carver, SPEC, MOST_ROWS, SPEC.projected_width());
            (StatePool::carve(carver, SPEC, [2, 5, 8], draft), rows, Chunked::carve(carver, MOST_ROWS))
        };
        let (pool, rows, room) = carve(&mut Carver::new(rig.put(&vec![POISON; Carver::measure(carve)])));
        Self {
            rig,
            scan: DeltaNet::new(&rig.compiler, SPEC, EPS),
            decode: DeltaDecode::new(&rig.compiler, SPEC, EPS, draft),
            pool,
            layer: pool.layer(1, weights().map(|values| rig.put(&values))),
            rows,
            room,
            seed: 10,
            actual: Vec::new(),
            expected: Vec::new(),
        }
    }

    fn draw(&mut self, tokens: usize) -> Vec<f32> {
        self.seed += 1;
        noise(self.seed, tokens * SPEC.projected_width(), 1.0)
    }

    fn append(&mut self, answer: &mut Answer, tokens: usize) {
        let (gpu, projected) = (&self.rig.gpu, self.draw(tokens));
        let waves = Waves::of_appends(&[Append { cache: answer.cache, tokens: &vec![0; tokens] }]);
        let chunked = self.room.upload(gpu, waves).unwrap();
        gpu.copy(self.rig.put_half(&projected), self.rows.projected).unwrap();
        let pass = DeltaPass { chunked: &chunked, weights: self.layer.weights, rows: self.rows };
        self.scan.append(gpu, pass, self.layer.states).unwrap();
        self.actual.extend(self.rig.get_half(self.rows.gated.first(tokens * SPEC.value_width())));
        self.expected.extend(answer.feed(&projected));
    }

    /// With a last row of padding.
    fn put_rows(&self, answers: &[Answer], runs: impl Fn(usize) -> bool) -> Buffer<DecodeRow> {
        let row = |index: usize| DecodeRow {
            own_tokens: answers[index].cache.own.tokens as u32,
            steps_left: runs(index).into(),
            ..DecodeRow::default()
        };
        self.rig.put(&Vec::from_iter((0..answers.len()).map(row).chain([DecodeRow::default()])))
    }

    /// `plan` takes a pass and a row to the tokens that it feeds, and those of them that it keeps.
    fn burst(&mut self, answers: &mut [Answer], passes: usize, plan: impl Fn(usize, usize) -> [usize; 2]) {
        let gpu = &self.rig.gpu;
        self.pool.start_burst(gpu, answers.iter().map(|answer| answer.cache), answers.len() + 1).unwrap();
        for pass in 0..passes {
            let counts = Vec::from_iter((0..answers.len()).map(|row| plan(pass, row)));
            self.pass(answers, &counts);
        }
        self.decode.fold(gpu, self.put_rows(answers, |_| false).first(answers.len()), self.pool).unwrap();
    }

    fn pass(&mut self, answers: &mut [Answer], counts: &[[usize; 2]]) {
        let (rig, in_width, out_width) = (self.rig, SPEC.projected_width(), SPEC.value_width());
        let (mut spans, mut slots) = (Vec::new(), 0);
        for &[fed, _] in counts.iter().chain(&[[0; 2]]) {
            spans.push(SlotSpan { first: slots as u32, count: fed as u32 });
            slots += fed.max(1);
        }
        let fed = if slots > spans.len() { Fed::WithDrafts { spans: rig.put(&spans), slots } } else { Fed::Alone };
        let batch =
            DecodeBatch { rows: self.put_rows(answers, |row| counts[row][0] > 0), tables: Buffer::default(), fed };
        let (projected, padding) = (self.draw(slots), vec![f32::NAN; logits_stride(in_width) - in_width]);
        let padded = Vec::from_iter(projected.chunks(in_width).flat_map(|row| [row, &padding].concat()));
        self.decode.step(&rig.gpu, rig.put(&padded), batch, self.layer, self.rows.gated).unwrap();
        let gated = rig.get_half(self.rows.gated.first(slots * out_width));
        for ((answer, span), &[_, kept]) in answers.iter_mut().zip(spans).zip(counts).filter(|(_, at)| at[1] > 0) {
            self.actual.extend(&gated[span.first as usize * out_width..][..kept * out_width]);
            self.expected.extend(answer.feed(&projected[span.first as usize * in_width..][..kept * in_width]));
        }
    }

    /// Of the outputs since the last check.
    fn check(&mut self, checks: &Checks, what: &str) {
        let (what, bound) = (format!("{}: {what}", self.rig), tolerance(self.rig, FORWARD_ROUNDINGS));
        close_by_head(checks, &what, [&self.actual, &self.expected], [SPEC.value_heads, DIM], bound);
        (self.actual, self.expected) = Default::default();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn answers_fork_from_a_prompt_and_alternate_with_appends() {
    let checks = Checks::default();
    for rig in Rig::each_in_both_precisions() {
        let (mut stage, mut prompt) = (Stage::new(&rig, 0), Answer::new(2));
        stage.append(&mut prompt, 70);
        let mut answers = [prompt.fork(4), prompt.fork(0), Answer::new(1)];
        for steps in [[BURST_STEPS, 1, 2], [2, 5, BURST_STEPS]] {
            stage.burst(&mut answers, BURST_STEPS, |pass, row| [usize::from(pass < steps[row]); 2]);
            stage.check(&checks, "a burst");
            answers.iter_mut().zip([2, 65, 1]).for_each(|(answer, tokens)| stage.append(answer, tokens));
            stage.check(&checks, "appends");
        }
        stage.append(&mut prompt.fork(3), 9);
        stage.check(&checks, "a late fork");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn rejected_drafts_leave_no_trace() {
    let checks = Checks::default();
    for (rig, draft) in Rig::each().iter().flat_map(|rig| [2, 15].map(|draft| (rig, draft))) {
        let (mut stage, mut prompt) = (Stage::new(rig, draft), Answer::new(0));
        stage.append(&mut prompt, 5);
        let (mut answers, most) = ([1, 2, 3].map(|slot| prompt.fork(slot)), draft + 1);
        // The second row keeps all, which with the longest drafts fills the burst.
        let plan = |pass: usize, row: usize| match row {
            0 => [most, 1],
            1 => [if pass < 2 { most } else { 0 }; 2],
            _ => [1 + (pass + 1) % 3, 1 + (pass + 1) % 3 / 2],
        };
        for _ in 0..2 {
            stage.burst(&mut answers, 5, plan);
            stage.check(&checks, &format!("drafts of {draft}"));
        }
    }
}

/// In the slowest head a token's decay is far below a 16-bit rounding, and a state that was rounded at each fold would
/// lose it.
#[test]
#[ignore = "needs a GPU"]
fn errors_do_not_build_up_over_many_folds() {
    let (checks, rig) = (Checks::default(), Rig::each().remove(0));
    let (mut stage, mut answers) = (Stage::new(&rig, 0), [Answer::new(0)]);
    for _ in 0..4 {
        (0..100).for_each(|_| stage.burst(&mut answers, 1, |_, _| [1; 2]));
        stage.check(&checks, "a hundred folds");
    }
}
