//! A step in which rows feed several tokens, against plain attention on the host for each of them.

use super::super::super::ops::{Block, DecodeAttention, DecodeBatch, DecodeRow, Division, Fed, SlotSpan, Workspace};
use super::scene::NORM_EPS;
use super::*;

const MOST_FED: usize = 8;
const PEAK: f32 = 7.0;
/// The fed tokens start an answer, end a page, cross its edge, and start one.
const DRAFTING: &[Group] = &[
    (389, &[Running(7), Running(15), Finished(16), Running(18), Running(0)]),
    (0, &[Running(20), Running(35), Running(17), Running(2)]),
    (700, &[Running(50)]),
];
const FED: [usize; 10] = [8, 3, 0, 8, 1, 5, 5, 2, 3, 7];

fn check(rig: &Rig, checks: &Checks, attention: &DecodeAttention, scene: &Scene, kv: KvFormat) {
    let (heads, group) = (scene.heads, scene.heads.group());
    let (mut rows, mut tables, mut spans, mut fed) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (row, count) in scene.rows.iter().zip(FED) {
        let (prefix_tokens, own_tokens) = (row.prefix_tokens as u32, (row.own_tokens + 1 - count.max(1)) as u32);
        rows.push(DecodeRow { prefix_tokens, own_tokens, steps_left: count as u32, table: tables.len() as u32 });
        tables.extend(row.prefix_pages.iter().chain(&row.own_pages).copied());
        spans.push(SlotSpan { first: fed.len() as u32, count: count as u32 });
        // Each as the row that it would be in a plain step.
        fed.extend((0..count).map(|index| Row { own_tokens: own_tokens as usize + index, ..row.clone() }));
    }
    let is_fed = |row: &Row, position| fed.iter().any(|fed| fed.slot(fed.tokens() - 1) == row.slot(position));
    let layer = Stage::pages(rig, scene, kv, |row, position| !is_fed(row, position));
    let slots = fed.len() + 3;
    let batch = DecodeBatch {
        rows: rig.put(&rows),
        tables: rig.put(&tables),
        fed: Fed::WithDrafts { spans: rig.put(&spans), slots },
    };
    let workspace = rig.gpu.carve(|carver| Workspace::carve(carver, rig.compiler.target)).unwrap();

    // Queries aim at each recent key in turn, and first at the next one, which they must not see.
    for back in (0..=MOST_FED + 1).chain([100, 1000]) {
        let (mut projected, mut expected, mut bounds) = (Vec::new(), Vec::new(), Vec::new());
        for row in &fed {
            let position = row.tokens() - 1;
            let has_next = row.own_tokens + 1 < row.own_pages.len() * crate::backend::PAGE_TOKENS;
            let target = (position + usize::from(has_next)).saturating_sub(back);
            let queries: Vec<_> = (0..heads.query).map(|head| scene.query_aimed_at(row, target, head, PEAK)).collect();
            let vector =
                |head: usize| queries.get(head).cloned().unwrap_or_else(|| scene.projected(row, position, head));
            projected.extend(scene.qkv(row, position, vector));
            for kv_head in 0..heads.kv {
                let prepared =
                    |head: usize| (scene.prepare(queries[head].clone(), position, head), target.min(position));
                let of_group: Vec<_> = (kv_head * group..(kv_head + 1) * group).map(prepared).collect();
                let reference = reference::attend(scene, (row, kv_head), &of_group, (kv, rig.precision)).unwrap();
                expected.extend(reference.output);
                bounds.extend(reference.bounds);
            }
        }
        projected.resize(slots * heads.qkv_width(), f32::NAN);
        let projected = rig.put(&projected);
        let whole_rows = attention.blocks.kinds.iter().map(|&block| Division { block, splits: 1 });
        for division in whole_rows.chain([Division { block: Block::USUAL, splits: 5 }]) {
            let output = rig.poisoned(slots * heads.q_width());
            rig.gpu.synchronize().unwrap();
            attention.attend_divided(&rig.gpu, projected, (batch, division), layer, output, workspace).unwrap();
            let what = format!("{heads:?}, {kv:?}, {division:?}, {back} back, {rig}");
            checks.within(&what, &rig.get_half(output.first(expected.len())), &expected, |at| bounds[at]);
            checks.require(format!("{what}: wrote to a spare slot"), rig.is_poisoned(output.skip(expected.len())));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_draft_sees_all_before_it_and_none_after() {
    // Tiles of 4, 2, 2, 2, 8 and 1 positions, the last in two blocks of heads.
    let more = [(Family::Llama, [2, 2, 64]), (Family::Qwen3, [9, 1, 128])];
    let configs = families().into_iter().chain(more.map(|(family, heads)| config(family, 128, heads)));
    let scenes: Vec<_> = configs.map(|config| Scene::new(&config, Keys::Plain, DRAFTING, PEAK)).collect();
    let checks = Checks::default();
    for rig in Rig::each() {
        let cases = scenes.iter().flat_map(|scene| [(scene, KvFormat::Native), (scene, KvFormat::Int8)]);
        let launcher =
            |(scene, kv): (&Scene, _)| DecodeAttention::new(&rig.compiler, scene.heads, NORM_EPS, kv, 0, MOST_FED - 1);
        let launchers: Vec<_> = cases.clone().map(launcher).collect();
        cases.zip(&launchers).for_each(|((scene, kv), attention)| check(&rig, &checks, attention, scene, kv));
    }
}
