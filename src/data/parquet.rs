//! Parquet, nested columns included.

use std::fs::File;
use std::panic;
use std::path::Path;

use parquet::basic::Compression;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use super::cell::{Cell, MAX_NESTING};
use super::row::{Place, Row, check_size};

pub fn rows(path: &Path) -> Result<Vec<Row>, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    // The reader panics on some damaged files and on column types that it lacks. Both are the file's fault.
    let report_panics = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let rows = panic::catch_unwind(|| read(file));
    panic::set_hook(report_panics);
    rows.unwrap_or_else(|cause| Err(unreadable(cause.downcast_ref::<String>().map_or("it is damaged", |text| text))))
}

fn unreadable(cause: impl std::fmt::Display) -> String {
    format!("not a readable Parquet file: {cause}")
}

fn read(file: File) -> Result<Vec<Row>, String> {
    let reader = SerializedFileReader::new(file).map_err(unreadable)?;
    // Parquet spends two levels of its schema on each list.
    let columns = reader.metadata().file_metadata().schema_descr().columns();
    if let Some(column) = columns.iter().find(|column| column.path().parts().len() > 2 * MAX_NESTING) {
        return Err(format!("column {:?} is nested more than {MAX_NESTING} levels deep", column.path().parts()[0]));
    }
    let mut chunks = reader.metadata().row_groups().iter().flat_map(|group| group.columns());
    if chunks.any(|chunk| matches!(chunk.compression(), Compression::BROTLI(_) | Compression::LZO)) {
        return Err("its compression, Brotli or LZO, is not supported. Save it again with Snappy, as in \
                    pandas.read_parquet(FILE).to_parquet(NEW_FILE)"
            .to_owned());
    }
    let rows = reader.get_row_iter(None).map_err(unreadable)?.enumerate().map(|(index, row)| {
        let (place, mut bytes) = (Place::Row(index + 1), 0);
        let cells = cell(&Field::Group(row.map_err(unreadable)?), &mut bytes);
        check_size(place, bytes).map(|()| Row { place, cells })
    });
    rows.collect()
}

/// Adds the size of the field's text to `bytes`.
fn cell(field: &Field, bytes: &mut usize) -> Cell {
    let mut text = |text: &str| {
        *bytes += text.len();
        Cell::Text(text.to_owned())
    };
    match field {
        Field::Str(value) => text(value),
        Field::Bytes(value) => value.as_utf8().map_or(Cell::Null, text),
        // Widened to 64 bits, 0.1 would become 0.10000000149.
        Field::Float(value) if value.is_finite() => Cell::Number(format!("{value:?}")),
        Field::Group(row) => {
            Cell::Record(row.get_column_iter().map(|(name, field)| (name.clone(), cell(field, bytes))).collect())
        }
        Field::ListInternal(list) => Cell::List(list.elements().iter().map(|field| cell(field, bytes)).collect()),
        Field::MapInternal(map) => {
            let entries = map
                .entries()
                .iter()
                .map(|(key, value)| (cell(key, bytes).as_text().unwrap_or_default().to_owned(), cell(value, bytes)));
            Cell::Record(entries.collect())
        }
        _ => match field.to_json_value() {
            serde_json::Value::Bool(value) => Cell::Bool(value),
            serde_json::Value::Number(value) => Cell::Number(value.to_string()),
            serde_json::Value::String(value) => text(&value),
            _ => Cell::Null,
        },
    }
}
