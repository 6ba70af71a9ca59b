//! The paged prefill on the same scenes. Its queries are aimed at their own key, at the next, which they must not see,
//! and at earlier ones.

use rayon::prelude::*;

use super::super::*;
use super::scene::State::Running;
use super::scene::{Group, Keys, Row, Scene};
use super::stage::{Path, Stage};
use super::{families, reference};
use crate::backend::cuda::ops::{PagedPrefill, PagedRows};
use crate::backend::{Append, KvCache, Paged};

const GROUPS: &[Group] =
    &[(149, &[Running(0), Running(16), Running(200)]), (64, &[Running(63), Running(90)]), (0, &[Running(140)])];
/// How many of each row's last tokens are appended: from inside a page and from its edge, over one tile and several.
const APPENDED: [usize; 6] = [1, 2, 150, 64, 27, 77];
const PEAK: f32 = 7.0;

/// One appended token's row of qkv, and `[q_width]` of expected outputs and of their bounds.
fn probe(scene: &Scene, whole: &Row, position: usize, format: (KvFormat, Precision)) -> [Vec<f32>; 3] {
    let row = &Row { own_tokens: position - whole.prefix_tokens, ..whole.clone() };
    let query = |head: usize| {
        let earlier = random::draw(position as u64, head as u64) as usize % (position + 1);
        let target = [position, (position + 1).min(whole.tokens() - 1), earlier][(position + head) % 3];
        (scene.prepare(scene.query_aimed_at(row, target, head, PEAK), position, head), target.min(position))
    };
    let queries: Vec<_> = (0..scene.heads.query).map(query).collect();
    let (mut output, mut bounds) = (Vec::new(), Vec::new());
    for (kv_head, queries) in queries.chunks(scene.heads.group()).enumerate() {
        let expected = reference::attend(scene, (row, kv_head), queries, format).unwrap();
        output.extend(expected.output);
        bounds.extend(expected.bounds);
    }
    // Keys and values must come from the pages.
    let vector = |head: usize| queries.get(head).map_or(vec![f32::NAN; scene.heads.dim], |(query, _)| query.clone());
    [scene.qkv(row, position, vector), output, bounds]
}

fn check(rig: &Rig, checks: &Checks, scene: &Scene, kv: KvFormat) {
    let (heads, prefill) = (scene.heads, PagedPrefill::new(&rig.compiler, scene.heads, kv));
    let (mut appends, mut places) = (Vec::new(), Vec::new());
    for (row, count) in scene.rows.iter().zip(APPENDED) {
        let prefix = Paged { tokens: row.prefix_tokens, pages: &row.prefix_pages, slot: 0 };
        let own = Paged { tokens: row.own_tokens + 1 - count, pages: &row.own_pages, slot: 0 };
        appends.push(Append { cache: KvCache { prefix, own }, tokens: &[0; 150][..count] });
        places.extend((row.tokens() - count..row.tokens()).map(|position| (row, position)));
    }
    let format = (kv, rig.precision);
    let probes: Vec<_> = places.par_iter().map(|&(row, position)| probe(scene, row, position, format)).collect();
    let [qkv, expected, bounds] =
        [0, 1, 2].map(|part| probes.iter().flat_map(|probe| probe[part].clone()).collect::<Vec<_>>());

    let layer = Stage::new(rig, scene, kv, Path::SplitKv).layer(|_, _| true);
    let rows = PagedRows::upload(&rig.gpu, &appends, rig.poisoned(places.len()), rig.poisoned(256)).unwrap();
    let output = rig.poisoned(expected.len());
    prefill.attend(&rig.gpu, rig.put_half(&qkv), rows, layer, output).unwrap();
    checks.within(format!("{heads:?}, {kv:?}, {rig}"), &rig.get_half(output), &expected, |at| bounds[at]);
}

#[test]
#[ignore = "needs a GPU"]
fn appended_tokens_see_all_before_them_and_nothing_after() {
    let checks = Checks::default();
    for (config, keys) in families().into_iter().zip([Keys::Outliers, Keys::Plain, Keys::Plain, Keys::Outliers]) {
        let scene = Scene::new(&config, keys, GROUPS, PEAK);
        for rig in Rig::each_in_both_precisions() {
            [KvFormat::Native, KvFormat::Int8].into_iter().for_each(|kv| check(&rig, &checks, &scene, kv));
        }
    }
}
