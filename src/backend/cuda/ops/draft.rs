//! The kernels around a pass with drafts; see draft.cu.

use anyhow::Result;

use super::DecodeRow;
use super::decode_attention::SlotSpan;
use super::sample::{SampleBuffers, SampleRow, SampledToken};
use crate::backend::cuda::runtime::{Buffer, Carver, Compiler, Gpu, Grid, Kernel, Variant, device_struct, kernels};
use crate::backend::draft::{self, CERTAIN, Corpus, Counts, GAP, LEVELS, LONGEST_MATCH, UNSEEN_VOTES, VOTERS};
use crate::backend::{MOST_ROW_STEPS, Setup};

kernels! {
    "draft.cu";
    propose(ProposeParams { corpus: Buffer<u32>, cursors: Buffer<Cursor>, rows: Buffer<DecodeRow>, drafts: Buffer<Draft> });
    allot(AllotParams {
        rows: Buffer<DecodeRow>,
        states: Buffer<SampleRow>,
        tokens: Buffer<u32>,
        forced: Buffer<u32>,
        drafts: Buffer<Draft>,
        spans: Buffer<SlotSpan>,
        slot_rows: Buffer<DecodeRow>,
        slot_states: Buffer<SampleRow>,
        slot_tokens: Buffer<u32>,
        slot_forced: Buffer<u32>,
        counts: Buffer<DraftCounts>,
        row_count: usize,
        slots: usize,
    });
    accept(AcceptParams {
        spans: Buffer<SlotSpan>,
        drafts: Buffer<Draft>,
        slot_rows: Buffer<DecodeRow>,
        slot_sampled: Buffer<SampledToken>,
        rows: Buffer<DecodeRow>,
        states: Buffer<SampleRow>,
        tokens: Buffer<u32>,
        sampled: Buffer<SampledToken>,
        corpus: Buffer<u32>,
        cursors: Buffer<Cursor>,
        counts: Buffer<DraftCounts>,
        row_count: usize,
    });
}

/// `allot` has a thread for each row of the largest batch.
const THREADS: usize = 1024;

device_struct! {
    struct Cursor {
        begin: u32,
        end: u32,
        at: u32,
    }
}

device_struct! {
    struct Draft {
        token: u32,
        level: u32,
    }
}

device_struct! {
    struct DraftCounts {
        offered: [u32; LEVELS],
        taken: [u32; LEVELS],
        row_passes: u32,
        accepted: u32,
    }
}

#[derive(Clone, Copy)]
pub struct DraftBuffers {
    corpus: Buffer<u32>,
    /// `[rows]`
    cursors: Buffer<Cursor>,
    /// `[rows, most]`
    drafts: Buffer<Draft>,
    /// `[rows]`
    pub spans: Buffer<SlotSpan>,
    /// `[slots]`: to the sampler, each slot is a row.
    pub slot_rows: Buffer<DecodeRow>,
    pub slots: SampleBuffers,
    counts: Buffer<DraftCounts>,
}

impl DraftBuffers {
    pub fn carve(carver: &mut Carver, setup: &Setup, sample: SampleBuffers, slots: usize) -> Self {
        let rows = sample.tokens.len();
        Self {
            corpus: carver.take(Corpus::capacity(setup.workload, rows)),
            cursors: carver.take(rows),
            drafts: carver.take(rows * setup.draft),
            spans: carver.take(rows),
            slot_rows: carver.take(slots),
            slots: SampleBuffers { stops: sample.stops, ..SampleBuffers::carve(carver, slots, setup.config.vocab) },
            counts: carver.take(1),
        }
    }

    pub fn corpus_capacity(&self) -> usize {
        self.corpus.len()
    }

    pub fn start_burst(&self, gpu: &Gpu, corpus: &Corpus) -> Result<()> {
        let cursor = |&draft::Cursor { begin, end, at }| Cursor { begin: begin as u32, end: end as u32, at: at as u32 };
        gpu.upload(&corpus.tokens, self.corpus)?;
        gpu.upload(&corpus.cursors.iter().map(cursor).collect::<Vec<_>>(), self.cursors)?;
        gpu.clear(self.counts)
    }

    pub fn read_counts(&self, gpu: &Gpu) -> Result<Counts> {
        let DraftCounts { offered, taken, row_passes, accepted } = gpu.download(self.counts)?[0];
        let [offered, taken] = [offered, taken].map(|counts| counts.map(|count| count as usize));
        Ok(Counts { offered, taken, row_passes: row_passes as usize, accepted: accepted as usize })
    }
}

pub struct Drafter {
    propose: Kernel<ProposeParams>,
    allot: Kernel<AllotParams>,
    accept: Kernel<AcceptParams>,
    /// The most drafts of one row.
    most: usize,
}

impl Drafter {
    pub fn new(compiler: &Compiler, most: usize) -> Self {
        let variant = |threads| {
            Variant::new(threads)
                .define("MAX_DRAFT", most)
                .define("BURST", MOST_ROW_STEPS)
                .define("GAP", GAP)
                .define("LONGEST_MATCH", LONGEST_MATCH)
                .define("VOTERS", VOTERS)
                .define("UNSEEN_VOTES", UNSEEN_VOTES)
                .define("CERTAIN", CERTAIN)
                .define("LEVELS", LEVELS)
        };
        let (small, large) = (variant(256), variant(THREADS));
        Self { propose: compiler.kernel(&small), allot: compiler.kernel(&large), accept: compiler.kernel(&small), most }
    }

    pub fn propose(&self, gpu: &Gpu, rows: Buffer<DecodeRow>, buffers: DraftBuffers) -> Result<()> {
        let (cursors, drafts) = (buffers.cursors.first(rows.len()), buffers.drafts.first(rows.len() * self.most));
        self.propose.launch(
            gpu,
            Grid::line(rows.len()),
            ProposeParams { corpus: buffers.corpus, cursors, rows, drafts },
        )
    }

    /// What `propose` found for each of the first `rows` rows.
    pub fn read_drafts(&self, gpu: &Gpu, rows: usize, buffers: DraftBuffers) -> Result<Vec<Vec<draft::Draft>>> {
        let on_host = |&Draft { token, level }| (level > 0).then_some(draft::Draft { token, level: level as usize });
        let all = gpu.download(buffers.drafts.first(rows * self.most))?;
        Ok(all.chunks(self.most).map(|drafts| drafts.iter().map_while(on_host).collect()).collect())
    }

    /// Fills the first `slots` slots, of which there is at least one for each running row.
    pub fn allot(
        &self,
        gpu: &Gpu,
        rows: Buffer<DecodeRow>,
        sample: SampleBuffers,
        buffers: DraftBuffers,
        slots: usize,
    ) -> Result<()> {
        assert!(rows.len() <= THREADS);
        let params = AllotParams {
            rows,
            states: sample.states,
            tokens: sample.tokens,
            forced: sample.forced,
            drafts: buffers.drafts,
            spans: buffers.spans.first(rows.len()),
            slot_rows: buffers.slot_rows.first(slots),
            slot_states: buffers.slots.states,
            slot_tokens: buffers.slots.tokens,
            slot_forced: buffers.slots.forced,
            counts: buffers.counts,
            row_count: rows.len(),
            slots,
        };
        self.allot.launch(gpu, Grid::line(1), params)
    }

    /// Once every slot has its sample.
    pub fn accept(
        &self,
        gpu: &Gpu,
        rows: Buffer<DecodeRow>,
        sample: SampleBuffers,
        buffers: DraftBuffers,
    ) -> Result<()> {
        let DraftBuffers { corpus, cursors, drafts, spans, slot_rows, slots, counts } = buffers;
        let SampleBuffers { states, tokens, sampled, .. } = sample;
        let (slot_sampled, row_count) = (slots.sampled, rows.len());
        let params = AcceptParams {
            spans,
            drafts,
            slot_rows,
            slot_sampled,
            rows,
            states,
            tokens,
            sampled,
            corpus,
            cursors,
            counts,
            row_count,
        };
        self.accept.launch(gpu, self.accept.covering(row_count), params)
    }
}
