//! Several files as one set: lists, folders and patterns, with weights and a holdout.

use super::*;

struct Folder(tempfile::TempDir);

impl Folder {
    /// `easy.csv` has the rows 1 to 6, and the two shards in `hard/` have 7 to 10.
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        std::fs::create_dir(folder.0.path().join("hard")).unwrap();
        folder.write("easy.csv", &(1..=6).fold("problem,solution\n".to_owned(), |rows, n| format!("{rows}q{n},{n}\n")));
        folder.write("hard/b.jsonl", &rows(9..=10));
        folder.write("hard/a.jsonl", &rows(7..=8));
        for other in ["hard/c.jsonl", "hard/README.md", "hard/LICENSE.txt", "hard/._a.jsonl"] {
            folder.write(other, if other == "hard/c.jsonl" { "" } else { "No data" });
        }
        folder
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.0.path().join(name), text).unwrap();
    }

    /// `@` in the text of a `[data]` table stands for the folder.
    fn load(&self, table: &str, with_training_set: bool) -> Result<(Option<Dataset>, Option<Dataset>)> {
        let settings: DataSettings = toml::from_str(&table.replace('@', &format!("{}/", self.0.path().display())))?;
        settings.validate()?;
        Loader {
            settings: &settings,
            tokenizer: &TOKENIZER,
            needs: MATH,
            supervision: None,
            row_rules: RowRules::Current,
        }
        .load(with_training_set)
    }

    fn train(&self, table: &str) -> Dataset {
        self.load(table, true).unwrap().0.unwrap()
    }

    #[track_caller]
    fn refuses(&self, table: &str, cause: &str) {
        let error = self.load(table, true).err().expect(cause);
        assert!(error.is::<BadInput>() && error.to_string().contains(cause), "{error}");
    }
}

fn rows(numbers: impl Iterator<Item = usize>) -> String {
    numbers.map(|n| format!("{}\n", json!({"question": format!("q{n}"), "answer": n}))).collect()
}

fn numbers(dataset: &Dataset) -> Vec<usize> {
    dataset.problems.iter().map(|problem| problem.number).collect()
}

#[test]
fn several_files_read_as_one_that_has_all_their_rows() {
    let (folder, whole) = (Folder::new(), loaded("t.jsonl", rows(1..=10), ""));
    for hard in ["'@hard'", "'@hard/*.jsonl'", "'@**/*.jsonl'", "'@hard/a.jsonl', '@hard/b.jsonl'"] {
        let dataset = folder.train(&format!("train = ['@easy.csv', {hard}]"));
        assert_eq!((&dataset.hash, numbers(&dataset)), (&whole.hash, numbers(&whole)), "{hard}");
    }
}

#[test]
fn a_row_s_source_is_its_column_or_else_its_entry() {
    let folder = Folder::new();
    folder.write("hard/b.jsonl", r#"{"question": "q", "answer": 1, "topic": "sets"}"#);
    let sources = |table| {
        let mut sources: Vec<_> = folder.train(table).problems.into_iter().filter_map(|row| row.source).collect();
        sources.dedup();
        sources
    };
    assert_eq!(sources("train = ['@easy.csv', '@hard']"), ["easy", "hard"]);
    assert_eq!(sources("train = ['@easy.csv', '@hard']\nsource_field = 'topic'"), ["easy", "hard", "sets"]);
    assert_eq!(sources("train = '@hard'"), [""; 0]);
}

#[test]
fn an_entry_without_data_is_refused() {
    let folder = Folder::new();
    folder.refuses("train = ['@easy.csv', '@hard/*.csv']", "hard/*.csv matches no file");
    folder.refuses("train = ['@easy.csv', '@hard/c*']", "hard/c*: it has no rows");
    folder.refuses("train = '@hard/*.md'", "README.md: name a folder, or a file that ends in");
    folder.write("hard/d.jsonl.gz", "");
    folder.refuses("train = '@hard'", "Unpack this one first");
    std::fs::remove_file(folder.0.path().join("easy.csv")).unwrap();
    folder.refuses("train = '@'", "holds no file that ends in");
}

#[test]
fn a_folder_of_several_splits_earns_a_warning() {
    let folder = Folder::new();
    folder.write("train.jsonl", &rows(11..=12));
    folder.write("test.jsonl", &rows(13..=14));
    assert!(folder.train("train = '@'").warnings[0].contains("has files of several splits"));
}

#[test]
fn weights_need_rows_and_put_each_entry_s_size_in_the_hash() {
    let (folder, table) = (Folder::new(), "train = ['@hard/a.jsonl', '@hard/b.jsonl']\nweights = [3, 1]");
    let before = folder.train(table).hash;
    folder.write("hard/a.jsonl", &rows(7..=9));
    folder.write("hard/b.jsonl", &rows(10..=10));
    assert_ne!(folder.train(table).hash, before);

    folder.write("hard/b.jsonl", &json!({"question": "a".repeat(2000), "answer": 1}).to_string());
    folder.refuses(table, "b.jsonl has a share in data.weights");
    folder.refuses(&table.replace("3, ", ""), "needs one for each of data.train's 2");
    for weights in ["0, 0", "-1, 2", "nan, 1", "inf, 1"] {
        folder.refuses(&table.replace("3, 1", weights), "none below 0 and not all 0");
    }
}

#[test]
fn held_out_prompts_are_never_trained_on() {
    let (folder, table) = (Folder::new(), "train = ['@easy.csv', '@hard']\nholdout = 3");
    let (Some(train), Some(eval)) = folder.load(table, true).unwrap() else { panic!("a set is missing") };
    let mut all = [numbers(&train), numbers(&eval)].concat();
    all.sort_unstable();
    assert_eq!((eval.problems.len(), all), (3, (1..=10).collect()));
    assert_eq!(folder.load(table, false).unwrap().1.unwrap().hash, eval.hash);

    folder.write("thrice.jsonl", &rows(1..=5).repeat(3));
    let (train, eval) = folder.load("train = '@thrice.jsonl'\nholdout = 4", true).unwrap();
    let (train, eval) = (train.unwrap(), eval.unwrap());
    assert_eq!((train.problems.len(), overlap_warning(&train.problems, &eval.problems)), (3, None));
    assert!(train.warnings[0].contains("8 more rows have a prompt of data.holdout's"));
    folder.refuses("train = '@thrice.jsonl'\nholdout = 5", "leaves no row to train on");
    folder.refuses("train = '@thrice.jsonl'\nholdout = 6", "has only 5 different prompts");
}

#[test]
fn keys_that_would_have_no_effect_are_refused() {
    let folder = Folder::new();
    folder.refuses("train = '@easy.csv'\neval = '@hard'\nholdout = 1", "set only one");
    assert!(folder.load("train = '@easy.csv'\neval = []\nholdout = 1", true).unwrap().1.is_some());
    let evaluated = |table| folder.load(table, true).unwrap().1.map(|dataset| dataset.hash);
    assert_eq!(evaluated("train = '@easy.csv'\nholdout = 0"), None);
    assert_eq!(
        evaluated("train = '@easy.csv'\neval = '@hard'\nholdout = 0"),
        evaluated("train = '@easy.csv'\neval = '@hard'")
    );
    for key in ["config", "train_split", "eval_split"] {
        folder.refuses(&format!("train = '@easy.csv'\n{key} = 'a'"), &format!("data.{key} needs hf://datasets/"));
    }
}

#[test]
fn an_agent_s_rows_are_held_out_though_they_have_no_prompts() {
    let folder = Folder::new();
    folder.write("games.csv", "secret\n1\n2\n3\n");
    let train = OneOrMany::One(folder.0.path().join("games.csv").display().to_string());
    let settings = &DataSettings { train, holdout: Some(2), ..DataSettings::default() };
    let needs = Needs { row: true, own_prompt: true, ..Needs::default() };
    let loader = Loader { settings, tokenizer: &TOKENIZER, needs, supervision: None, row_rules: RowRules::Current };
    let (train, eval) = loader.load(true).unwrap();
    assert_eq!([train, eval].map(|dataset| dataset.unwrap().problems.len()), [1, 2]);
}
