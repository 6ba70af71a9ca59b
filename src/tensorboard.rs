//! Scalars as a TensorBoard event file: protocol buffers in TFRecord frames.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde_json::Value;

const FILE_PREFIX: &str = "events.out.tfevents.";
const FILE_SUFFIX: &str = ".grpo";

// Field numbers in TensorBoard's event.proto and summary.proto.
const EVENT_WALL_TIME: u8 = 1;
const EVENT_STEP: u8 = 2;
const EVENT_FILE_VERSION: u8 = 3;
const EVENT_SUMMARY: u8 = 5;
const EVENT_SESSION_LOG: u8 = 7;
const SESSION_STATUS: u8 = 1;
const SESSION_STARTED: u64 = 1;
const SUMMARY_VALUE: u8 = 1;
const VALUE_TAG: u8 = 1;
const VALUE_SIMPLE: u8 = 2;

pub struct Writer {
    path: PathBuf,
    file: File,
}

impl Writer {
    /// Replaces the event files that an earlier start left, which may hold steps that a resume does again. The caller
    /// then records the steps that stand.
    pub fn start(folder: &Path) -> Result<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let path = folder.join(format!("{FILE_PREFIX}{}.{:09}{FILE_SUFFIX}", now.as_secs(), now.subsec_nanos()));
        let create = || {
            fs::create_dir_all(folder)?;
            for entry in fs::read_dir(folder)? {
                let (name, length) = entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?.len())))?;
                if name.to_str().is_some_and(|name| name.starts_with(FILE_PREFIX) && name.ends_with(FILE_SUFFIX)) {
                    // A TensorBoard that is watching stalls if its file vanishes, so that one stays a while, empty.
                    if length > 0 { fs::write(folder.join(name), "")? } else { fs::remove_file(folder.join(name))? }
                }
            }
            File::create(&path)
        };
        let file = create().with_context(|| format!("cannot write {}", path.display()))?;
        let mut writer = Self { path, file };
        writer.write(event(None, 0).bytes(EVENT_FILE_VERSION, b"brain.Event:2"))?;
        // Tells a TensorBoard that is already watching to forget what it has read.
        let started = Message::default().integer(SESSION_STATUS, SESSION_STARTED);
        writer.write(event(None, 0).bytes(EVENT_SESSION_LOG, &started.0))?;
        Ok(writer)
    }

    /// Records every number in one line of a log, under `section`.
    pub fn record(&mut self, section: &str, line: &Value) -> Result<()> {
        let mut summary = Message::default();
        for (tag, number) in scalars(section, line) {
            let scalar = Message::default().bytes(VALUE_TAG, tag.as_bytes()).float(VALUE_SIMPLE, number as f32);
            summary = summary.bytes(SUMMARY_VALUE, &scalar.0);
        }
        let step = line["step"].as_u64().unwrap_or_default();
        self.write(event(line["timestamp"].as_f64(), step).bytes(EVENT_SUMMARY, &summary.0))
    }

    fn write(&mut self, Message(event): Message) -> Result<()> {
        let length = (event.len() as u64).to_le_bytes();
        let frame = [&length[..], &masked_crc(&length), &event, &masked_crc(&event)].concat();
        self.file.write_all(&frame).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// Every number in one line of a log, with its tag. Times get a section of their own.
pub fn scalars(section: &str, line: &Value) -> impl Iterator<Item = (String, f64)> {
    let fields = line.as_object().into_iter().flatten();
    fields.filter(|(key, _)| !["step", "timestamp"].contains(&key.as_str())).filter_map(move |(key, value)| {
        let tag = key.strip_suffix("_time_s").map_or(format!("{section}/{key}"), |stage| format!("time_s/{stage}"));
        Some((tag, value.as_f64().or(value.as_bool().map(f64::from))?))
    })
}

fn event(time: Option<f64>, step: u64) -> Message {
    let time = time.unwrap_or_else(|| SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
    Message::default().double(EVENT_WALL_TIME, time).integer(EVENT_STEP, step)
}

/// A protocol buffer. Each field starts with its number and, in the low three bits, how it is stored.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn integer(self, field: u8, value: u64) -> Self {
        self.append(&[field << 3]).varint(value)
    }

    fn double(self, field: u8, value: f64) -> Self {
        self.append(&[field << 3 | 1]).append(&value.to_le_bytes())
    }

    fn bytes(self, field: u8, value: &[u8]) -> Self {
        self.append(&[field << 3 | 2]).varint(value.len() as u64).append(value)
    }

    fn float(self, field: u8, value: f32) -> Self {
        self.append(&[field << 3 | 5]).append(&value.to_le_bytes())
    }

    fn varint(self, value: u64) -> Self {
        if value < 0x80 { self.append(&[value as u8]) } else { self.append(&[value as u8 | 0x80]).varint(value >> 7) }
    }

    fn append(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }
}

fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_checksum_is_the_one_that_tensorboard_expects() {
        assert_eq!(super::crc32c(b"123456789"), 0xe306_9283);
        // The frame of a 24-byte event, as TensorBoard's own writer makes it.
        assert_eq!(super::masked_crc(&24_u64.to_le_bytes()), [0xa3, 0x7f, 0x4b, 0x22]);
    }
}
