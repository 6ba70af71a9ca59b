//! What a recipe takes from the program. A run stores it, so that its command line means the same to later releases.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use toml::Table;

use super::keys::{leaves, without_index};
use super::{Builtin, Recipe};
use crate::error::bad_input;

const VERSION_1_DEFAULTS: &str = include_str!("../../recipes/version-1/defaults.toml");
const VERSION_1_BUILTINS: [(&str, &str); 4] = [
    ("gsm8k", include_str!("../../recipes/version-1/gsm8k.toml")),
    ("gsm8k-smol", include_str!("../../recipes/version-1/gsm8k-smol.toml")),
    ("sums", include_str!("../../recipes/version-1/sums.toml")),
    ("sums-cpu", include_str!("../../recipes/version-1/sums-cpu.toml")),
];

/// It starts empty. What it lacks is taken from this release when first needed, and then kept.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Baseline {
    /// Each one's text, by its name.
    builtins: BTreeMap<String, String>,
    /// Values as TOML, since JSON has no `inf`, by dotted key. All rewards share theirs.
    defaults: BTreeMap<String, String>,
}

impl Baseline {
    /// Stands for what the runs of that version did not record.
    pub fn version_1() -> Self {
        let builtins = VERSION_1_BUILTINS.map(|(name, text)| (name.into(), text.into())).into();
        let mut defaults: Table = VERSION_1_DEFAULTS.parse().expect("a test reads this file");
        let defaults = leaves(&mut defaults).into_iter().map(|(key, value)| (key, value.to_string())).collect();
        Self { builtins, defaults }
    }

    /// Adds the keys that did not exist when a run `stored` its recipe, at the values that keep it as it was.
    pub fn with_later_keys(mut self, stored: &str) -> Result<Self> {
        let known = BTreeSet::from_iter(leaves(&mut stored.parse()?).iter().map(|(key, _)| without_index(key)));
        for (key, value) in Self::version_1().defaults.into_iter().filter(|(key, _)| !known.contains(key)) {
            self.defaults.entry(key).or_insert(value);
        }
        Ok(self)
    }

    /// Whether it holds another text of that recipe than this release's.
    pub fn has_other(&self, builtin: Builtin) -> bool {
        self.builtins.get(builtin.name).is_some_and(|text| text != builtin.text)
    }

    pub(super) fn text_of(&mut self, builtin: Builtin) -> String {
        self.builtins.entry(builtin.name.into()).or_insert_with(|| builtin.text.into()).clone()
    }

    /// Fills in the keys that are not `given`.
    pub fn complete(&mut self, mut given: Table) -> Result<Recipe> {
        let given_keys = BTreeSet::from_iter(leaves(&mut given).into_iter().map(|(key, _)| key));
        let mut whole = Table::try_from(to_recipe(given)?)?;
        for (key, value) in leaves(&mut whole).into_iter().filter(|(key, _)| !given_keys.contains(key)) {
            let kept = self.defaults.entry(without_index(&key)).or_insert_with(|| value.to_string());
            *value = kept.parse().with_context(|| format!("cannot read the run's default for `{key}`"))?;
        }
        to_recipe(whole)
    }
}

fn to_recipe(table: Table) -> Result<Recipe> {
    table.try_into().map_err(|error: toml::de::Error| bad_input!("{}", error.to_string().trim().replace('\n', " ")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recipe::{Source, keys};

    fn load(source: &Source, baseline: &mut Baseline, assignments: &[&str]) -> Recipe {
        source.load_on(baseline, &Vec::from_iter(assignments.iter().map(|&text| text.into()))).unwrap()
    }

    #[test]
    fn a_kept_default_applies_wherever_its_key_is_not_given() {
        let mut baseline = Baseline::default();
        load(&Source::Defaults, &mut baseline, &["lora.alpha=1"]);
        for (key, value) in [("optimizer.clip_norm", "inf"), ("lora.rank", "3"), ("reward.weight", "0.5")] {
            *baseline.defaults.get_mut(key).unwrap() = value.into();
        }
        let plain = load(&Source::Defaults, &mut baseline, &[]);
        assert!(plain.optimizer.clip_norm.is_infinite() && plain.lora.is_none());

        let given = ["optimizer.clip_norm=1", "lora.alpha=1", "reward.weight=2", "reward.1.kind=math"];
        let changed = load(&Source::Defaults, &mut baseline, &given);
        assert_eq!((changed.optimizer.clip_norm, changed.lora.unwrap().rank), (1.0, 3));
        assert_eq!([changed.reward[0].weight, changed.reward[1].weight], [2.0, 0.5]);
    }

    #[test]
    fn only_keys_that_a_stored_recipe_lacks_take_their_oldest_value() {
        let baseline = Baseline::default().with_later_keys("seed = 7\n[[reward]]\nweight = 2.0").unwrap();
        assert_eq!(baseline.defaults["rollout.refill"], "0");
        assert!(!baseline.defaults.contains_key("seed") && !baseline.defaults.contains_key("reward.weight"));
    }

    /// Without its line, a later change to the default would reach the runs that are older than the key.
    #[test]
    fn every_default_has_its_oldest_value_on_record() {
        const REQUIRED: [&str; 3] = ["model.name", "teacher.name", "data.train"];
        let (mut today, oldest) = (Baseline::default(), Baseline::version_1().defaults);
        today.complete("[lora]\n[sft]\n[teacher]\n[agent]".parse().unwrap()).unwrap();
        for key in today.defaults.keys().filter(|key| !REQUIRED.contains(&key.as_str())) {
            assert!(oldest.contains_key(key), "recipes/version-1/defaults.toml needs a line for `{key}`");
        }
    }

    #[test]
    fn the_recipes_of_version_1_still_load() {
        let known = keys::known();
        assert!(Baseline::version_1().defaults.keys().all(|key| known.contains(key)));
        for (name, _) in VERSION_1_BUILTINS {
            let recipe = load(&Source::Builtin(Builtin::find(name).unwrap()), &mut Baseline::version_1(), &[]);
            assert_eq!(recipe.warnings(), [""; 0]);
        }
    }
}
