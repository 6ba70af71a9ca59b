//! Decode attention against plain attention on the host.
//!
//! Over many keys, a diffuse softmax hides a lost one. So a test runs many probes of one decode step, and aims a query
//! at each key of each row in turn. Each test also makes sure that leaving that key out would fail it.

mod drafts;
mod paged_prefill;
mod reference;
mod scene;
mod stage;

use rayon::prelude::*;

use self::scene::State::{Finished, Running};
use self::scene::{Group, Keys, Row, Scene};
use self::stage::{Path, Stage, fed_position, launcher, projections};
use super::super::ops::{Cascades, are_wide};
use super::super::runtime::Target;
use super::rig::POISON;
use super::*;

/// Prefixes that end inside a page and at its edge, that are too short to share, and that are empty. Newest tokens at
/// the start, the middle and the end of a page. Whole and broken cascades, with finished members in each place: the
/// table of one that ends at a page's edge runs on into the next row's prefix.
const GROUPS: &[Group] = &[
    (389, &[Running(0), Finished(16), Running(15), Running(16), Running(37)]),
    (20, &[Running(5), Finished(3)]),
    (384, &[Finished(32), Running(17), Finished(7), Finished(0), Running(3)]),
    (0, &[Running(0), Running(40)]),
];
/// Long enough for more splits than the last block merges at a time.
const ONE_LONG_ROW: &[Group] = &[(2100, &[Running(90)])];

/// Each row's last few cached tokens come from decode steps, as in a burst that started in the middle of a page.
const EARLIER_STEPS: usize = 3;

/// A scene with its probes, and what they should give.
struct Case {
    scene: Scene,
    kv: KvFormat,
    /// `[probes, padded rows, qkv_width]`
    projected: Vec<f32>,
    /// Each running row's `[probes, q_width]`.
    expected: Vec<Vec<f32>>,
    bounds: Vec<Vec<f32>>,
}

impl Case {
    fn new(config: &Config, keys: Keys, groups: &[Group], kv: KvFormat, precision: Precision) -> Self {
        // The target then has about half of the weight. With a large bias, int8 blurs the scores too much for that.
        let peak = if keys == Keys::LargeBias && kv == KvFormat::Int8 { 14.0 } else { 7.0 };
        let scene = Scene::new(config, keys, groups, peak);
        let (heads, group) = (scene.heads, scene.heads.group());
        let probes = scene.rows.iter().map(Row::tokens).max().unwrap().div_ceil(group);
        let target = |row: &Row, probe: usize, head: usize| (probe * group + head % group) % row.tokens();
        let query = |row: &Row, probe, head| scene.query_aimed_at(row, target(row, probe, head), head, peak);
        let projected = (0..probes).into_par_iter().flat_map_iter(|probe| {
            projections(&scene, |row| row.running.then(|| row.tokens() - 1), |row, head| query(row, probe, head))
        });

        let of_row = |row: &Row| {
            let (mut expected, mut bounds) = (vec![0.0; probes * heads.q_width()], vec![0.0; probes * heads.q_width()]);
            for kv_head in 0..heads.kv {
                let of_group = |probe| (kv_head * group..(kv_head + 1) * group).map(move |head| (probe, head));
                let places: Vec<_> = (0..probes).flat_map(of_group).collect();
                let prepared = |probe, head| scene.prepare(query(row, probe, head), row.tokens() - 1, head);
                let queries: Vec<_> =
                    places.iter().map(|&(probe, head)| (prepared(probe, head), target(row, probe, head))).collect();
                let reference = reference::attend(&scene, (row, kv_head), &queries, (kv, precision)).unwrap();
                for (index, (probe, head)) in places.into_iter().enumerate() {
                    let channels = index * heads.dim..(index + 1) * heads.dim;
                    let shows = |at: usize| {
                        (reference.without_target[at] - reference.output[at]).abs() > 2.0 * reference.bounds[at]
                    };
                    assert!(row.tokens() == 1 || channels.clone().any(shows), "a lost key could pass: {keys:?} {kv:?}");
                    let to = probe * heads.q_width() + head * heads.dim;
                    expected[to..][..heads.dim].copy_from_slice(&reference.output[channels.clone()]);
                    bounds[to..][..heads.dim].copy_from_slice(&reference.bounds[channels]);
                }
            }
            (expected, bounds)
        };
        let (expected, bounds) = scene.rows.par_iter().filter(|row| row.running).map(of_row).unzip();
        Self { projected: projected.collect(), scene, kv, expected, bounds }
    }
}

fn check(rig: &Rig, checks: &Checks, case: &Case, path: Path) {
    let scene = &case.scene;
    let stage = Stage::new(rig, scene, case.kv, path);
    let what = format!("{:?}, {:?} keys, {:?}, {path:?}, {rig}", scene.heads, scene.keys, case.kv);
    let is_decoded = |row: &Row, position| (0..=EARLIER_STEPS).any(|step| fed_position(row, step) == Some(position));
    let layer = stage.layer(|row, position| !is_decoded(row, position));
    let before = rig.get(layer.pages.cast::<u32>());
    for steps_before in (1..=EARLIER_STEPS).rev() {
        let projected = projections(scene, |row| fed_position(row, steps_before), |_, _| vec![1.0; scene.heads.dim]);
        stage.attend(layer, stage.batch(steps_before), &projected);
    }

    let batch = stage.batch(0);
    let output = stage.attend(layer, batch, &case.projected);
    let width = scene.heads.q_width();
    let of_row = |output: &[f32], index: usize| -> Vec<f32> {
        output.chunks(batch.rows.len() * width).flat_map(|probe| &probe[index * width..][..width]).copied().collect()
    };
    let again = stage.attend(layer, batch, &case.projected[..batch.rows.len() * scene.heads.qkv_width()]);
    let running = scene.rows.iter().enumerate().filter(|(_, row)| row.running);
    for ((index, _), (expected, bounds)) in running.zip(case.expected.iter().zip(&case.bounds)) {
        let actual = of_row(&output, index);
        checks.within(format!("{what}, row {index}"), &actual, expected, |at| bounds[at]);
        checks.same_bits(format!("{what}, row {index} again"), &of_row(&again, index), &actual[..width]);
    }

    // A prefill of just the decoded tokens shows which words those may change.
    let (after, allowed) = (rig.get(layer.pages.cast::<u32>()), rig.get(stage.layer(is_decoded).pages.cast::<u32>()));
    let is_stray = |&at: &usize| after[at] != before[at] && allowed[at] == u32::from_ne_bytes([POISON; 4]);
    let strays = (0..after.len()).filter(is_stray).count();
    checks.require(format!("{what}: {strays} words of other tokens were overwritten"), strays == 0);
}

/// Every path that each shape can take, in both cache formats and on both kernel paths.
fn check_all(shapes: &[(Config, Keys)], groups: &[Group], paths: &[Path], precision: Precision) {
    let mut rigs = Vec::new();
    for card in cards() {
        // A few rows fill a card of one SM, and are then not split.
        let rig = |multiprocessors| Rig::new(&card, Target { multiprocessors, ..card.target }, precision);
        rigs.push([rig(132), rig(1)]);
    }
    let runs = |config: &Config| {
        let can_take = |path: &&Path| match path {
            Path::SplitKv | Path::WholeRows => true,
            Path::SideBySide => !are_wide(config.heads()),
            Path::Cascades => Cascades::can_form(config.heads(), usize::MAX),
        };
        let on_each_rig = |&path| rigs.iter().map(move |rigs| (&rigs[usize::from(path != Path::SplitKv)], path));
        paths.iter().filter(can_take).flat_map(on_each_rig).collect::<Vec<_>>()
    };
    let variants = || shapes.iter().flat_map(|shape| [(shape, KvFormat::Native), (shape, KvFormat::Int8)]);
    // All compile in the background.
    for ((config, _), kv) in variants() {
        runs(config).into_iter().for_each(|(rig, path)| drop(launcher(rig, config.heads(), kv, path)));
    }
    let checks = Checks::default();
    for ((config, keys), kv) in variants() {
        let case = Case::new(config, *keys, groups, kv, precision);
        runs(config).into_iter().for_each(|(rig, path)| check(rig, &checks, &case, path));
    }
}

const ALL_PATHS: &[Path] = &[Path::SplitKv, Path::WholeRows, Path::SideBySide, Path::Cascades];

/// A shape of each family, in cascades of 4, 2, 2 and 2 rows.
fn families() -> [Config; 4] {
    let [qwen3, qwen2, llama] =
        [(Family::Qwen3, [4, 2, 128]), (Family::Qwen2, [4, 1, 64]), (Family::Llama, [6, 2, 64])]
            .map(|(family, heads)| config(family, 128, heads));
    [qwen3, qwen2, llama, gated_attention([8, 2, 256])]
}

#[test]
#[ignore = "needs a GPU"]
fn every_key_counts_with_any_grouping_of_heads() {
    // No grouping, groups that fill one block's slots alone, and one that takes two blocks unevenly.
    let more = [(Family::Llama, [2, 2, 64]), (Family::Qwen2, [7, 1, 64]), (Family::Qwen3, [9, 1, 128])];
    let configs = families().into_iter().chain(more.map(|(family, heads)| config(family, 128, heads)));
    check_all(&configs.map(|config| (config, Keys::Plain)).collect::<Vec<_>>(), GROUPS, ALL_PATHS, Precision::Bf16);
}

#[test]
#[ignore = "needs a GPU"]
fn outlier_channels_and_large_biases_cost_only_what_the_format_must() {
    let mut shapes = families().map(|config| (config, Keys::Outliers)).to_vec();
    shapes.push((families()[1].clone(), Keys::LargeBias));
    check_all(&shapes, GROUPS, &[Path::Cascades], Precision::Bf16);
}

#[test]
#[ignore = "needs a GPU"]
fn every_key_counts_in_fp16() {
    let [qwen3, qwen2, ..] = families();
    check_all(&[(qwen3, Keys::Outliers), (qwen2, Keys::LargeBias)], GROUPS, &[Path::Cascades], Precision::Fp16);
}

#[test]
#[ignore = "needs a GPU"]
fn every_key_counts_among_many_splits() {
    check_all(
        &[(config(Family::Llama, 128, [8, 1, 128]), Keys::Plain)],
        ONE_LONG_ROW,
        &[Path::SplitKv],
        Precision::Bf16,
    );
}

#[test]
#[ignore = "needs a GPU"]
fn an_int8_cache_keeps_a_nan() {
    let [_, _, llama, _] = families();
    let scene = Scene::new(&llama, Keys::Plain, &[(0, &[Running(20)])], 1.0);
    let (heads, checks) = (scene.heads, Checks::default());
    for rig in Rig::each() {
        let stage = Stage::new(&rig, &scene, KvFormat::Int8, Path::SplitKv);
        for (name, head) in [("key", scene.key_head(0)), ("value", scene.value_head(0))] {
            let mut projected = projections(&scene, |row| fed_position(row, 0), |_, _| vec![1.0; heads.dim]);
            projected[head * heads.dim + 9] = f32::NAN;
            let output = stage.attend(stage.layer(|_, _| true), stage.batch(0), &projected);
            let actual: Vec<bool> = output[..heads.q_width()].iter().map(|value| value.is_nan()).collect();
            let expected: Vec<bool> = (0..heads.q_width()).map(|at| at / heads.dim < heads.group()).collect();
            checks.equal(format!("in a {name}, {rig}"), &actual, &expected);
        }
    }
}
