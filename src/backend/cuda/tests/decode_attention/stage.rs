//! Puts a scene on the card, and runs decode steps on it.

use super::super::*;
use super::scene::{NORM_EPS, Row, Scene};
use crate::backend::Paged;
use crate::backend::cuda::ops::{
    Block, Cascades, DecodeAttention, DecodeBatch, DecodeRow, Division, Fed, PagedLayer, Rotation, StoreKv, Workspace,
    layer_page_bytes,
};

/// The probes have up to this many padding rows, which also changes the size of block that the launcher chooses.
pub const MAX_PADDING: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    SplitKv,
    WholeRows,
    SideBySide,
    Cascades,
}

/// One step's `[padded rows, qkv_width]`. `fed` gives the position of a row's token, or `None` if it feeds none.
pub fn projections(
    scene: &Scene,
    fed: impl Fn(&Row) -> Option<usize>,
    query: impl Fn(&Row, usize) -> Vec<f32>,
) -> Vec<f32> {
    let heads = scene.heads;
    // Rows that feed nothing have numbers that would show wherever they were stored.
    let mut projected = vec![5.0; (scene.rows.len() + MAX_PADDING) * heads.qkv_width()];
    for (row, qkv) in scene.rows.iter().zip(projected.chunks_mut(heads.qkv_width())) {
        let Some(position) = fed(row) else { continue };
        let vector = |head| if head < heads.query { query(row, head) } else { scene.projected(row, position, head) };
        qkv.copy_from_slice(&scene.qkv(row, position, vector));
    }
    projected
}

/// The position that a row feeds, this many steps before the probes.
pub fn fed_position(row: &Row, steps_before: usize) -> Option<usize> {
    (row.running && row.own_tokens >= steps_before).then(|| row.tokens() - 1 - steps_before)
}

/// A scene on the card.
pub struct Stage<'a> {
    rig: &'a Rig,
    scene: &'a Scene,
    kv: KvFormat,
    attention: DecodeAttention,
    path: Path,
    workspace: Workspace,
    cascades: Option<Cascades>,
}

pub fn launcher(rig: &Rig, heads: Heads, kv: KvFormat, path: Path) -> DecodeAttention {
    let longest_prefix = if path == Path::Cascades { usize::MAX } else { 0 };
    DecodeAttention::new(&rig.compiler, heads, NORM_EPS, kv, longest_prefix, 0)
}

impl<'a> Stage<'a> {
    pub fn new(rig: &'a Rig, scene: &'a Scene, kv: KvFormat, path: Path) -> Self {
        let attention = launcher(rig, scene.heads, kv, path);
        let padded = scene.rows.len() + MAX_PADDING;
        assert_eq!(attention.suits_cascades(padded), path != Path::SplitKv, "the batch would take another path");
        let cascades = (path == Path::Cascades).then(|| {
            let prefix = |row: &'a Row| Paged { tokens: row.prefix_tokens, pages: &row.prefix_pages, slot: 0 };
            let prefixes: Vec<_> = scene.rows.iter().map(prefix).collect();
            let room = rig.gpu.carve(|carver| Cascades::carve(carver, scene.heads, padded)).unwrap();
            room.form(&rig.gpu, scene.heads, &prefixes, padded).unwrap().expect("some rows share a long prefix")
        });
        let workspace = rig.gpu.carve(|carver| Workspace::carve(carver, rig.compiler.target)).unwrap();
        Self { rig, scene, kv, attention, path, workspace, cascades }
    }

    pub fn layer(&self, is_stored: impl Fn(&Row, usize) -> bool) -> PagedLayer {
        Self::pages(self.rig, self.scene, self.kv, is_stored)
    }

    /// Poisoned pages, in which a prefill has then stored the chosen positions of each row.
    pub fn pages(rig: &Rig, scene: &Scene, kv: KvFormat, is_stored: impl Fn(&Row, usize) -> bool) -> PagedLayer {
        let mut tokens = std::collections::BTreeMap::new();
        for row in &scene.rows {
            let stored = (0..row.tokens()).filter(|&position| is_stored(row, position));
            tokens.extend(stored.map(|position| (row.slot(position), (row, position))));
        }
        let mut qkv = Vec::new();
        for &(row, position) in tokens.values() {
            qkv.extend(scene.qkv(row, position, |head| scene.cached(row, position, head)));
        }
        let layer = PagedLayer {
            pages: rig.poisoned(scene.pages * layer_page_bytes(scene.heads, kv)),
            rotation: Rotation {
                cos_sin: rig.put(&scene.cos_sin),
                norms_or_bias: rig.put(&norm_weights(&scene.norms_or_bias, scene.heads.zero_centered_norms)),
            },
        };
        let slots: Vec<u32> = tokens.into_keys().collect();
        let store = StoreKv::new(&rig.compiler, scene.heads, kv);
        store.run(&rig.gpu, rig.put_half(&qkv), rig.put(&slots), layer).unwrap();
        layer
    }

    pub fn batch(&self, steps_before: usize) -> DecodeBatch {
        let (mut rows, mut tables) = (Vec::new(), Vec::new());
        for row in &self.scene.rows {
            let fed = fed_position(row, steps_before);
            rows.push(DecodeRow {
                prefix_tokens: row.prefix_tokens as u32,
                own_tokens: fed.map_or(row.own_tokens, |position| position - row.prefix_tokens) as u32,
                steps_left: fed.is_some().into(),
                table: tables.len() as u32,
            });
            tables.extend(row.prefix_pages.iter().chain(&row.own_pages).copied());
        }
        rows.resize(rows.len() + MAX_PADDING, DecodeRow::default());
        DecodeBatch {
            rows: self.rig.put(&rows),
            tables: self.rig.put(&tables),
            fed: self.cascades.map_or(Fed::Alone, Fed::InCascades),
        }
    }

    /// Launches a step for each `[padded rows, qkv_width]` of `projected`, and returns as many outputs.
    pub fn attend(&self, layer: PagedLayer, batch: DecodeBatch, projected: &[f32]) -> Vec<f32> {
        let (rig, heads, padded) = (self.rig, self.scene.heads, batch.rows.len());
        let steps = projected.len() / (padded * heads.qkv_width());
        let (projected, output) = (rig.put(projected), rig.poisoned(steps * padded * heads.q_width()));
        // A dependent launch reads its rows and pages before it waits for anything.
        rig.gpu.synchronize().unwrap();
        for step in 0..steps {
            let batch = DecodeBatch { rows: batch.rows.first(padded - step % (MAX_PADDING + 1)), ..batch };
            let projected = projected.skip(step * padded * heads.qkv_width());
            let output = output.skip(step * padded * heads.q_width());
            let division = match self.path {
                Path::SplitKv | Path::WholeRows => self.attention.blocks.fullest(batch.rows.len()),
                Path::SideBySide => Division { block: Block::SIDE_BY_SIDE, splits: 1 },
                Path::Cascades => Division { block: Block::USUAL, splits: 1 },
            };
            self.attention
                .attend_divided(&rig.gpu, projected, (batch, division), layer, output, self.workspace)
                .unwrap();
        }
        rig.get_half(output)
    }
}
