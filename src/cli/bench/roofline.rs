//! Each call of a step beside the least time that it could take.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::backend::Plan;

/// One call, or all of one kind.
#[derive(Clone, Default, Serialize)]
pub struct Row {
    name: &'static str,
    layer: String,
    /// Absent where the plan was not run.
    ms: Option<f64>,
    bytes: usize,
    gflop: f64,
    /// On an H100. Absent for a plan that ran on a processor.
    floor_ms: Option<f64>,
}

impl Row {
    /// What sets the order: the time lost to the floor, or whichever of the two is known.
    fn weight(&self) -> f64 {
        self.lost_ms().or(self.ms).or(self.floor_ms).unwrap_or(0.0)
    }

    fn lost_ms(&self) -> Option<f64> {
        Some(self.ms? - self.floor_ms?)
    }

    fn add(&mut self, other: &Self) {
        let sum = |own: Option<f64>, other: Option<f64>| Some(own.unwrap_or(0.0) + other?);
        (self.ms, self.floor_ms) = (sum(self.ms, other.ms), sum(self.floor_ms, other.floor_ms));
        (self.bytes, self.gflop) = (self.bytes + other.bytes, self.gflop + other.gflop);
    }

    fn to_text(&self) -> String {
        let share = self.floor_ms.zip(self.ms).map_or("-".into(), |(floor, ms)| format!("{:.0}%", 100.0 * floor / ms));
        let [ms, floor, lost] =
            [self.ms, self.floor_ms, self.lost_ms()].map(|ms| ms.map_or("-".into(), |ms| format!("{ms:.3}")));
        let Self { name, layer, gflop, .. } = self;
        format!("{name:<18}{ms:>10}{:>10.1}{gflop:>9.2}{floor:>9}{share:>7}{lost:>9}  {layer}", self.bytes as f64 / 1e6)
    }
}

/// The calls of a plan, worst first. `times` has the milliseconds of each step, if it was run.
pub fn rows(plan: &Plan, times: Option<&[f64]>, on_gpu: bool) -> Vec<Row> {
    let rows = plan.steps.iter().enumerate().map(|(index, step)| Row {
        name: step.call.name(),
        layer: step.label.to_string(),
        ms: times.map(|times| times[index]),
        bytes: step.bytes(plan.placement.precision),
        gflop: step.call.flops() as f64 / 1e9,
        floor_ms: on_gpu.then(|| 1e3 * step.call.floor_for(step.bytes(plan.placement.precision))),
    });
    worst_first(rows.collect())
}

fn worst_first(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort_by(|a, b| b.weight().total_cmp(&a.weight()));
    rows
}

/// The total, each kind of call, and then every call.
pub fn table(rows: &[Row]) -> String {
    let total = |name, rows: &[&Row]| {
        let mut total = Row { name, layer: format!("{} calls", rows.len()), ..Row::default() };
        rows.iter().for_each(|row| total.add(row));
        total
    };
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    rows.iter().for_each(|row| kinds.entry(row.name).or_default().push(row));
    let kinds = worst_first(kinds.into_iter().map(|(name, rows)| total(name, &rows)).collect());
    let header =
        format!("{:<18}{:>10}{:>10}{:>9}{:>9}{:>7}{:>9}  layer", "call", "ms", "MB", "GFLOP", "floor", "share", "lost");
    let lines = |rows: &[Row]| rows.iter().map(Row::to_text).collect::<Vec<_>>().join("\n");
    format!(
        "{header}\n{}\n{}\n\n{header}\n{}",
        total("all", &rows.iter().collect::<Vec<_>>()).to_text(),
        lines(&kinds),
        lines(rows)
    )
}
