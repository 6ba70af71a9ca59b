//! Configs and splits in the hub's Parquet copy of a data set, whose files are `CONFIG/SPLIT/0000.parquet`.

use std::collections::BTreeSet;

use super::settings::{DataSettings, Split};

/// The hub converts only the first 5 GB of a large split.
const PARTIAL: &str = "partial-";
const MOST_NAMES_SHOWN: usize = 30;

struct Shard<'a> {
    config: &'a str,
    split: &'a str,
    file: &'a str,
}

impl<'a> Shard<'a> {
    fn of(file: &'a str) -> Option<Self> {
        let (folder, _) = file.strip_suffix(".parquet")?.rsplit_once('/')?;
        let (config, split) = folder.rsplit_once('/')?;
        let split = split.strip_prefix(PARTIAL).unwrap_or(split);
        // A split with many files is spread over `train-part0`, `train-part1` and so on. Its own name has no hyphen.
        Some(Self { config, split: split.split_once("-part").map_or(split, |(split, _)| split), file })
    }
}

pub fn is_partial(file: &str) -> bool {
    file.rsplit('/').nth(1).is_some_and(|split| split.starts_with(PARTIAL))
}

/// The files of the split that the recipe asks for.
pub fn files<'a>(listing: &'a [String], settings: &DataSettings, split: Split) -> Result<Vec<&'a str>, String> {
    let mut shards: Vec<_> = listing.iter().filter_map(|file| Shard::of(file)).collect();
    let configs: BTreeSet<_> = shards.iter().map(|shard| shard.config).collect();
    let Some(&first) = configs.first() else {
        return Err("this revision is no Parquet copy: name its files, with a pattern after the revision".to_owned());
    };
    let config = settings.config.as_deref().unwrap_or(if configs.len() == 1 { first } else { "default" });
    if !configs.contains(config) {
        let fault = settings.config.as_ref().map_or("several configs".into(), |name| format!("no config {name:?}"));
        return Err(format!("it has {fault}. Set data.config to one of {}", list(configs)));
    }
    shards.retain(|shard| shard.config == config);

    let (key, chosen, usual) = match split {
        Split::Train => ("data.train_split", &settings.train_split, &["train"][..]),
        Split::Eval => ("data.eval_split", &settings.eval_split, &["test", "validation"][..]),
    };
    let wanted = chosen.as_deref().map_or(usual.to_vec(), |name| vec![name]);
    let splits: BTreeSet<_> = shards.iter().map(|shard| shard.split).collect();
    let name = wanted.iter().find(|name| splits.contains(*name)).ok_or_else(|| {
        let (wanted, splits) = (wanted[0], list(splits.iter().copied()));
        format!("its config {config:?} has no split {wanted:?}. Set {key} to one of {splits}")
    })?;
    Ok(shards.iter().filter(|shard| shard.split == *name).map(|shard| shard.file).collect())
}

pub fn list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names: Vec<_> = names.into_iter().collect();
    match names.split_at_checked(MOST_NAMES_SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ if names.is_empty() => "none that can be read".to_owned(),
        _ => names.join(", "),
    }
}
