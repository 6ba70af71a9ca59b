//! The model that a recipe's `[teacher]` names.

use anyhow::{Context, Result};

use crate::backend::TeacherSetup;
use crate::console::excerpt;
use crate::error::bad_input;
use crate::model::Model;
use crate::open::{Opened, Opener};
use crate::recipe::TeacherSettings;

pub struct Teacher {
    pub setup: TeacherSetup,
    /// `None` for the student's own starting weights.
    model: Option<Model>,
    /// The hub's commit, for a model from there.
    pub revision: Option<String>,
}

impl Teacher {
    pub fn open(settings: &TeacherSettings, student: &Model, open_model: Opener) -> Result<Self> {
        let setup = |model: &Model| TeacherSetup { config: model.config.clone(), weights: settings.weights.into() };
        if settings.name == TeacherSettings::SELF {
            return Ok(Self { setup: setup(student), model: None, revision: None });
        }
        let open = || -> Result<Self> {
            let Opened { model, revision } = open_model(&settings.name)?;
            require_same_vocabulary(&model, student)?;
            Ok(Self { setup: setup(&model), model: Some(model), revision })
        };
        open().with_context(|| format!("the teacher {}", settings.name))
    }

    pub fn model<'a>(&'a self, student: &'a Model) -> &'a Model {
        self.model.as_ref().unwrap_or(student)
    }
}

/// The teacher scores the student's very ids. Its head may have more spare rows, as larger Qwen models do.
fn require_same_vocabulary(teacher: &Model, student: &Model) -> Result<()> {
    const CURE: &str = "A teacher needs the student's vocabulary: take a larger model of the same family";
    let (rows, student_rows) = (teacher.config.vocab, student.config.vocab);
    if rows < student_rows {
        return Err(bad_input!("its `vocab_size` is {rows}, and the student's {student_rows}. {CURE}"));
    }
    let Some(id) = (0..rows as u32).find(|&id| teacher.tokenizer.token(id) != student.tokenizer.token(id)) else {
        return Ok(());
    };
    let [theirs, ours] =
        [teacher, student].map(|model| model.tokenizer.token(id).map_or("unused".into(), |token| excerpt(&token)));
    Err(bad_input!("its token {id} is {theirs}, and the student's {ours}. {CURE}"))
}
