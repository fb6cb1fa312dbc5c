//! The history as a TensorBoard event file: TFRecord frames around `tensorflow.Event` messages.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use prost::Message;

use crate::train::folder::RunFolder;
use crate::train::{self, Observer, Row, State};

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

/// Writes the event file. TensorBoard follows it as it grows, so it is appended to and not replaced.
pub struct TensorBoard {
    path: PathBuf,
    file: Option<File>,
}

impl Observer for TensorBoard {
    fn observe(&mut self, event: &mut train::Event, state: &State) -> Result<()> {
        let written = match event {
            train::Event::Start => self.start(state.history()),
            train::Event::Row(row) => self.append(&scalars(row, now())),
            _ => Ok(()),
        };
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl TensorBoard {
    pub fn new(folder: &RunFolder) -> Self {
        Self { path: folder.file(&format!("events.out.tfevents.{:.0}{SUFFIX}", now())), file: None }
    }

    /// Starts a file that holds `history`. Earlier ones go: after a kill they hold rows that will be done again.
    fn start(&mut self, history: &[Row]) -> Result<()> {
        for entry in fs::read_dir(self.path.with_file_name("."))? {
            let entry = entry?;
            if entry.file_name().to_str().is_some_and(|name| name.contains("tfevents") && name.ends_with(SUFFIX)) {
                fs::remove_file(entry.path())?;
            }
        }
        self.file = Some(File::create(&self.path)?);
        let mut wall_time = now() - history.iter().map(|row| row.seconds).sum::<f64>();
        self.append(&Event { wall_time, file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        history.iter().try_for_each(|row| {
            wall_time += row.seconds;
            self.append(&scalars(row, wall_time))
        })
    }

    fn append(&mut self, event: &Event) -> Result<()> {
        let checked = |bytes: &[u8]| {
            let masked = crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8);
            [bytes, &masked.to_le_bytes()].concat()
        };
        let body = event.encode_to_vec();
        let frame = [checked(&(body.len() as u64).to_le_bytes()), checked(&body)].concat();
        Ok(self.file.iter().try_for_each(|mut file| file.write_all(&frame))?)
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
