//! The findings as tables: rounded and explained for people, and in full as CSV.

use anyhow::Result;

use super::findings::{Cost, Findings, Section};
use super::render::{Cell, Document, Table};
use super::scores::{Figure, METRICS};
use super::study::Study;
use crate::data::{Split, csv_safe};
use crate::messages::counted;
use crate::metrics::{COLUMNS, Column};
use crate::train::{Keep, Options, describe, spelling};

pub fn document(study: &Study, findings: &Findings) -> Document {
    let (Split { train, val, test }, first) = (&study.split, &study.entrants[0].1);
    let seeds: Vec<String> = study.seeds.clone().map(|seed| seed.to_string()).collect();
    let facts = vec![
        ("Cases", format!("{} train, {} val, {} test, the same in every run", train.len(), val.len(), test.len())),
        ("Seeds", seeds.join(", ")),
        ("Recipe", spelling(&first.config.recipe)),
    ];
    let mut tables = score_tables(study, findings, &findings.sections[0]);
    tables.extend([cost_table(study, findings), training_table(study, findings)]);
    tables.extend(findings.sections[1..].iter().flat_map(|section| score_tables(study, findings, section)));
    Document { title: format!("Comparison on {}", first.config.data_name()), facts, tables }
}

/// A table with a row for each network.
fn table(study: &Study, title: String, note: String, headings: &[&str], cells: impl Fn(usize) -> Vec<Cell>) -> Table {
    let rows = study.entrants.iter().enumerate().map(|(index, (entrant, _))| (entrant.title(), cells(index)));
    Table { title, note, headings: headings.iter().map(|&heading| heading.into()).collect(), rows: rows.collect() }
}

fn score_tables(study: &Study, findings: &Findings, section: &Section) -> Vec<Table> {
    let headings = METRICS.map(|metric| COLUMNS[metric].heading(&findings.unit));
    let scope = section.class.as_ref().map_or(String::new(), |class| format!(", class {class}"));
    let of_metrics = |title: &str, note: String, cell: &dyn Fn(&Column, &Figure) -> Cell| {
        table(study, format!("{title}{scope}"), note, &headings.each_ref().map(String::as_str), |network| {
            METRICS.iter().zip(&section.figures[network]).map(|(&at, figure)| cell(&COLUMNS[at], figure)).collect()
        })
    };
    let spread = |column: &Column, mean, deviation: Option<f64>| {
        let deviation = deviation.map_or(String::new(), |_| format!(" ± {}", column.show(deviation)));
        Cell::from(column.show(mean) + &deviation)
    };
    let (cases, seeds) = (study.split.test.len(), study.seeds.clone().count());
    let classes = if section.class.is_none() && findings.sections.len() > 1 { " and their classes" } else { "" };
    let averaged = if seeds > 1 { format!(", each averaged over {seeds} seeds") } else { String::new() };

    let note = format!(
        "Mean ± standard deviation over the {cases} test cases{classes}{averaged}. \
         Higher Dice and IoU, lower distances, and a RAVD nearer 0 are better."
    );
    let mut tables = vec![of_metrics("Test scores", note, &|column, own| spread(column, own.mean, own.over_cases))];
    if seeds > 1 {
        let note = format!("Mean ± standard deviation over {seeds} seeds of a run's mean test score.");
        tables.push(of_metrics("Spread over seeds", note, &|column, own| spread(column, own.mean, own.over_seeds)));
    }
    if study.entrants.len() > 1 {
        let baseline = study.entrants[0].0.title();
        let drawn = if findings.patients < cases { "patients" } else { "cases" };
        let note = format!(
            "Each mean less that of {baseline}, with the 95% interval of a paired bootstrap over the {} test {drawn}. \
             It covers the choice of test {drawn}, not of seeds, and is not corrected for multiple comparisons.",
            findings.patients
        );
        let mut differences = of_metrics(&format!("Differences from {baseline}"), note, &|column, own| {
            let sign = if own.difference.is_some_and(|difference| difference > 0.0) { "+" } else { "" };
            let below = own.interval.map(|ends| format!("({})", column.show_range(ends)));
            Cell { text: format!("{sign}{}", column.show(own.difference)), below }
        });
        differences.rows.remove(0);
        tables.push(differences);
    }
    tables
}

fn cost_table(study: &Study, findings: &Findings) -> Table {
    let note = format!(
        "For inference on one input, with a multiply-add as two operations. \
         The time is the median at batch 1 on {}, without reading or resizing.",
        study.entrants[0].1.device
    );
    let headings = ["Input", "Parameters (M)", "GFLOPs", "Time (ms)", "Inputs/s"];
    table(study, "Cost".into(), note, &headings, |network| {
        let Cost { window, parameters, gflop, ms } = findings.costs[network];
        let numbers = [parameters as f64 / 1e6, gflop, ms, 1e3 / ms].map(|number| format!("{number:.2}"));
        [window.to_string()].into_iter().chain(numbers).map(Cell::from).collect()
    })
}

fn training_table(study: &Study, findings: &Findings) -> Table {
    type Setting = fn(&Options) -> Option<String>;
    let settings: [Setting; 4] = [
        |own| own.optimizer.as_ref().map(spelling),
        |own| own.rate.map(|rate| rate.to_string()),
        |own| own.batch.map(|batch| batch.to_string()),
        |own| {
            own.epochs
                .map(|epochs| counted(epochs.get(), "epoch"))
                .or(own.steps.map(|steps| counted(steps.get(), "step")))
        },
    ];
    let mut note = match findings.settings.iter().flatten().any(|own| own.keep == Some(Keep::Last)) {
        true => "Each run that finished its schedule is tested with its last weights.",
        false => "Each run is tested with the weights of its best validation Dice.",
    }
    .to_owned();
    if findings.settings.iter().flatten().any(|own| own.time_limit.is_some() || own.patience.is_some()) {
        note += " A time limit or patience was set, so runs may have ended before their last step.";
    }
    table(study, "Training".into(), note, &["Layers", "Optimizer", "Rate", "Batch", "Length"], |network| {
        let job = &study.entrants[network].1;
        let below = job.config.encoder_weights.as_ref().map(|_| "(pretrained encoder)".into());
        // Free memory or a time limit can give one network's runs different batches or lengths.
        let cell = |setting: Setting| {
            let mut values: Vec<String> = findings.settings[network].iter().filter_map(setting).collect();
            values.dedup();
            Cell::from(values.join(", "))
        };
        [Cell { text: describe(job.config.architecture), below }].into_iter().chain(settings.map(cell)).collect()
    })
}

/// One record for each section and network. The class is empty in those over all classes.
pub fn csv(study: &Study, findings: &Findings) -> Result<Vec<u8>> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    let endings = ["", "_sd_cases", "_sd_seeds", "_difference", "_difference_low", "_difference_high"];
    let figures = METRICS.into_iter().flat_map(|at| endings.map(|ending| format!("{}{ending}", COLUMNS[at].key)));
    let leading = ["model", "class", "seeds", "input", "parameters", "gflops", "ms", "device", "unit"];
    csv.write_record(leading.map(String::from).into_iter().chain(figures))?;
    for Section { class, figures } in &findings.sections {
        for (((entrant, job), cost), figures) in study.entrants.iter().zip(&findings.costs).zip(figures) {
            let leading = [
                spelling(entrant),
                csv_safe(class.as_deref().unwrap_or_default()).into(),
                study.seeds.clone().count().to_string(),
                cost.window.to_string(),
                cost.parameters.to_string(),
                cost.gflop.to_string(),
                cost.ms.to_string(),
                job.device.to_string(),
                csv_safe(&findings.unit).into(),
            ];
            let numbers = figures.iter().flat_map(|own| {
                let [low, high] = [0, 1].map(|end| own.interval.map(|ends| ends[end]));
                [own.mean, own.over_cases, own.over_seeds, own.difference, low, high]
            });
            let numbers = numbers.map(|number| number.map(|number| number.to_string()).unwrap_or_default());
            csv.write_record(leading.into_iter().chain(numbers))?;
        }
    }
    Ok(csv.into_inner()?)
}
