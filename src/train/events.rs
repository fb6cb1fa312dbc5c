//! The history as a TensorBoard event file: TFRecord frames around `tensorflow.Event` messages.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use prost::Message;

use super::history::{History, Row};

const SUFFIX: &str = ".d2hu";

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    // Optional, or a value of 0 would be left out of the message.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// An open event file. TensorBoard follows it as it grows, so it is appended to and not replaced.
pub struct Events {
    file: File,
    path: PathBuf,
}

impl Events {
    /// Starts a file that holds `history`. Earlier ones go: after a kill they hold rows that will be done again.
    pub fn start(folder: &Path, history: &History) -> Result<Self> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_name().to_str().is_some_and(|name| name.contains("tfevents") && name.ends_with(SUFFIX)) {
                fs::remove_file(entry.path())?;
            }
        }
        let path = folder.join(format!("events.out.tfevents.{:.0}{SUFFIX}", now()));
        let file = File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        let mut events = Self { file, path };
        let mut wall_time = now() - history.0.iter().map(|row| row.seconds).sum::<f64>();
        events.append(&Event { wall_time, file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        for row in &history.0 {
            wall_time += row.seconds;
            events.append(&scalars(row, wall_time))?;
        }
        Ok(events)
    }

    pub fn record(&mut self, row: &Row) -> Result<()> {
        self.append(&scalars(row, now()))
    }

    fn append(&mut self, event: &Event) -> Result<()> {
        let checked = |bytes: &[u8]| {
            let masked = crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8);
            [bytes, &masked.to_le_bytes()].concat()
        };
        let body = event.encode_to_vec();
        let frame = [checked(&(body.len() as u64).to_le_bytes()), checked(&body)].concat();
        self.file.write_all(&frame).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn scalars(row: &Row, wall_time: f64) -> Event {
    let values = [
        ("train/loss", row.loss),
        ("train/rate", Some(row.rate)),
        ("train/images_per_second", Some(row.images_per_second)),
        ("val/loss", row.val_loss),
        ("val/dice", row.val_dice),
    ];
    let scalar =
        |(tag, value): (&str, Option<f64>)| Some(Scalar { tag: tag.into(), simple_value: Some(value? as f32) });
    let summary = Summary { value: values.into_iter().filter_map(scalar).collect() };
    Event { wall_time, step: row.step as i64, file_version: None, summary: Some(summary) }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
