//! Decode attention in teams, against the same rows alone.

use super::super::ops::{
    DecodeAttention, DecodeBatch, DecodeRow, PagedLayer, Rotation, Spill, Teams, layer_page_bytes,
};
use super::*;
use crate::backend::{PAGE_TOKENS, Paged};

const PAGES: usize = 96;
const OWN_PAGES: usize = 3;
/// Each group's prefix tokens and rows: whole and broken teams, a short prefix, and one that ends at a page's edge.
const GROUPS: [(usize, usize); 3] = [(405, 7), (20, 2), (384, 9)];

#[test]
#[ignore = "needs a GPU"]
fn rows_in_teams_attend_as_they_do_alone() {
    let mut pages = 0..PAGES as u32;
    let prefix_pages = GROUPS.map(|(tokens, _)| pages.by_ref().take(tokens.div_ceil(PAGE_TOKENS)).collect::<Vec<_>>());
    let prefix = |group: usize| Paged { tokens: GROUPS[group].0, pages: &prefix_pages[group] };
    let prefixes: Vec<_> = (0..GROUPS.len()).flat_map(|group| vec![prefix(group); GROUPS[group].1]).collect();
    let (mut rows, mut tables) = (Vec::new(), Vec::new());
    for (index, prefix) in prefixes.iter().enumerate() {
        let own_tokens = (11 * index % (OWN_PAGES * PAGE_TOKENS)) as u32;
        let steps_left = u32::from(index % 5 != 1);
        rows.push(DecodeRow {
            prefix_tokens: prefix.tokens as u32,
            own_tokens,
            steps_left,
            table: tables.len() as u32,
        });
        tables.extend(
            prefix.pages.iter().copied().chain((PAGES + index * OWN_PAGES..).take(OWN_PAGES).map(|page| page as u32)),
        );
    }
    rows.push(DecodeRow::default());
    let slots: Vec<u32> = (0..((PAGES + rows.len() * OWN_PAGES) * PAGE_TOKENS) as u32).collect();

    let shapes = [configs()[0].clone(), configs()[2].clone(), config(Family::Llama, 128, [2, 2, 64])];
    for rig in Rig::each() {
        for (config, kv) in shapes.iter().flat_map(|config| [(config, KvFormat::Native), (config, KvFormat::Int8)]) {
            let (gpu, attention) =
                (&rig.gpu, DecodeAttention::new(&rig.compiler, config.heads(), config.norm_eps, kv, GROUPS[0].0));
            let layer = PagedLayer {
                pages: rig.poisoned(slots.len() / PAGE_TOKENS * layer_page_bytes(config.heads(), kv)),
                rotation: Rotation { cos_sin: rig.put(&cos_sin(config, 512)), vectors: rig.put(&[1.5; 256]) },
            };
            let cached = rig.put_narrow(&noise(1, slots.len() * config.heads().qkv_width(), 1.0));
            attention.store_prefix(gpu, cached, rig.put(&slots), layer).unwrap();
            let projected = rig.put(&noise(2, rows.len() * config.heads().qkv_width(), 1.0));
            let spill = gpu.carve(|carver| Spill::carve(carver, rig.compiler.target)).unwrap();
            let room = gpu.carve(|carver| Teams::carve(carver, config.heads(), rows.len())).unwrap();
            let teams = room.form(gpu, config.heads(), &prefixes, rows.len()).unwrap().unwrap();
            // Twice in teams, as each layer reuses the counters of the one before.
            let [alone, together, again] = [None, Some(teams), Some(teams)].map(|teams| {
                let batch = DecodeBatch { rows: rig.put(&rows), tables: rig.put(&tables), teams };
                let output = rig.poisoned(rows.len() * config.heads().q_width());
                gpu.synchronize().unwrap();
                attention.attend(gpu, projected, batch, layer, output, spill).unwrap();
                rig.get_narrow(output)
            });
            for (index, _) in rows.iter().enumerate().filter(|(_, row)| row.steps_left > 0) {
                let (what, at) = (
                    format!("{kv:?}, row {index}"),
                    index * config.heads().q_width()..(index + 1) * config.heads().q_width(),
                );
                assert_close(&what, &together[at.clone()], &alone[at.clone()], BF16_ERROR);
                assert_eq!(together[at.clone()], again[at], "{what}");
            }
        }
    }
}
