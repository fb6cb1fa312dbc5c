//! `d2hu._native`, the half of the Python module that calls the library. `python/d2hu` has the half that users see.
//!
//! Settings arrive as the command's own flags and results leave as JSON, so neither has a second definition here.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Command};
use log::{Level, LevelFilter, Log, Metadata, Record};
use numpy::{IntoPyArray, PyArray1};
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use serde_json::json;

use crate::CancellationToken;
use crate::cli::{self, ProgressDisplay};
use crate::data::{Affine, Classes, Given, Scan, find_scans};
use crate::messages::Usage;
use crate::metrics::{ClassName, Measurement};
use crate::predict::{Member, Predictor};
use crate::train::{Options, Outcome, Training};

pyo3::create_exception!(d2hu, Error, PyException, "A job failed. The message has the cause and the remedy.");

/// How soon Ctrl-C is noticed.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

fn to_python(error: anyhow::Error) -> PyErr {
    if error.is::<Usage>() { PyValueError::new_err(format!("{error:#}")) } else { Error::new_err(format!("{error:#}")) }
}

fn parse<T: Args>(flags: &[OsString]) -> PyResult<T> {
    let command = T::augment_args(Command::new("d2hu").no_binary_name(true).disable_help_flag(true));
    let parsed = command.try_get_matches_from(flags).and_then(|matches| T::from_arg_matches(&matches));
    parsed.map_err(|error| {
        PyValueError::new_err(error.to_string().split("\nUsage:").next().unwrap_or_default().trim().to_owned())
    })
}

/// Runs `work` without the GIL. An exception from a signal handler cancels it, and is raised once it has stopped.
fn interruptible<T: Send>(py: Python, work: impl FnOnce(&CancellationToken) -> Result<T> + Send) -> PyResult<T> {
    let (token, (sender, receiver)) = (&CancellationToken::default(), mpsc::channel());
    py.detach(move || {
        thread::scope(|scope| {
            scope.spawn(move || drop(sender.send(work(token))));
            loop {
                match receiver.recv_timeout(SIGNAL_CHECK) {
                    Ok(result) => return result.map_err(to_python),
                    Err(mpsc::RecvTimeoutError::Disconnected) => return Err(Error::new_err("d2hu has panicked")),
                    Err(_) => Python::attach(|py| py.check_signals()).inspect_err(|_| token.cancel())?,
                }
            }
        })
    })
}

/// Passes the library's log to Python's logger `d2hu`.
struct PythonLog;

impl Log for PythonLog {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
    }

    fn log(&self, record: &Record) {
        let method = if record.level() == Level::Error { "error" } else { "info" };
        let pass = |py: Python| {
            let logger = py.import("logging")?.call_method1("getLogger", ("d2hu",))?;
            logger.call_method1(method, (record.args().to_string(),)).map(drop)
        };
        // A handler that fails is no reason to stop a run.
        let _ = self.enabled(record.metadata()).then(|| Python::attach(pass));
    }

    fn flush(&self) {}
}

fn log_to_python() {
    let _ = log::set_logger(&PythonLog).map(|()| log::set_max_level(LevelFilter::Info));
}

/// A file, or the bytes of a `.npy` file with any position.
#[derive(FromPyObject)]
enum Input {
    Array(pyo3::pybacked::PyBackedBytes, Option<Affine>),
    Path(PathBuf),
}

#[pyclass(frozen)]
struct Model {
    members: Mutex<Vec<Member>>,
    settings: cli::ModelArgs,
    classes: Classes,
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, run: PathBuf, flags: Vec<OsString>) -> PyResult<Self> {
        log_to_python();
        let settings = parse::<cli::ModelArgs>(&flags)?.for_single_scans().map_err(to_python)?;
        let members = interruptible(py, |_| settings.load(&settings.checkpoints(&run)?))?;
        Ok(Self { classes: members[0].preprocessing.classes.clone(), members: Mutex::new(members), settings })
    }

    /// As JSON.
    fn classes(&self) -> String {
        json!(self.classes).to_string()
    }

    fn predict(&self, py: Python, input: Input, flags: Vec<OsString>, probabilities: bool) -> PyResult<Prediction> {
        let given: Given = parse(&flags)?;
        interruptible(py, |token| {
            cli::check_spacing(&given.spacing)?;
            let mut members = self.members.lock().unwrap_or_else(PoisonError::into_inner);
            let (name, scan) = match &input {
                Input::Array(npy, affine) => ("the array".into(), Scan::from_npy(npy, *affine).context("the array")?),
                Input::Path(path) => {
                    let preprocessing = &members[0].preprocessing;
                    let (sources, _) = preprocessing.assemble(find_scans(path, preprocessing.channel_files)?);
                    let sources: Vec<_> = sources.into_iter().collect::<Result<_>>()?;
                    ensure!(sources.len() == 1, "{} holds {} scans; give one at a time", path.display(), sources.len());
                    (sources[0].name.clone(), sources[0].read()?)
                }
            };
            let mut predictor: Predictor = self.settings.predictor(&mut members).cancelled_by(token);
            let inner = predictor.predict_scan(&scan, &given, probabilities).with_context(|| name.clone())?;
            Ok(Prediction { name, inner, classes: self.classes.clone(), given })
        })
    }
}

#[pyclass(frozen)]
struct Prediction {
    name: String,
    inner: crate::data::Prediction,
    classes: Classes,
    given: Given,
}

#[pymethods]
impl Prediction {
    /// Slices, rows and columns.
    fn shape(&self) -> [usize; 3] {
        crate::metrics::Lattice::of(&self.inner.mask.grid).shape
    }

    /// Each voxel's class, counted from 1.
    fn classes<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<u8>> {
        PyArray1::from_slice(py, &self.inner.mask.classes)
    }

    fn probabilities<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f32>> {
        Vec::from_iter(self.inner.probabilities.iter().flatten().map(|&value| f32::from(value) / 65535.0))
            .into_pyarray(py)
    }

    /// As JSON.
    fn measurements(&self, py: Python) -> PyResult<String> {
        let mask = crate::data::Mask {
            grid: self.given.spaced(&self.inner.mask.grid).map_err(to_python)?,
            ..self.inner.mask.clone()
        };
        Ok(py.detach(|| json!(Measurement::all(&self.name, &mask, &ClassName::all(&self.classes))).to_string()))
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.inner.mask.write(&path, &self.classes)).map_err(to_python)
    }
}

/// Returns the run's folder, and its validation Dice.
#[pyfunction]
fn train(py: Python, flags: Vec<OsString>, out: Option<PathBuf>, resume: bool) -> PyResult<(PathBuf, Option<f64>)> {
    log_to_python();
    let options: Options = parse(&flags)?;
    interruptible(py, |token| {
        let training = out.into_iter().fold(Training::new(options), Training::out).resume(resume);
        let Outcome { run, val_dice, .. } =
            training.observer(ProgressDisplay::lines_only()).cancelled_by(token).run()?;
        Ok((run, val_dice))
    })
}

/// Returns what `d2hu eval --json` prints.
#[pyfunction]
fn evaluate(py: Python, flags: Vec<OsString>) -> PyResult<String> {
    log_to_python();
    let args: cli::EvalArgs = parse(&flags)?;
    interruptible(py, |_| Ok(serde_json::to_string(&args.evaluate()?)?))
}

/// The `d2hu` command. Returns its exit status.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| cli::run_arguments(arguments))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("Error", module.py().get_type::<Error>())?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Model>()?;
    module.add_class::<Prediction>()?;
    module.add_function(wrap_pyfunction!(train, module)?)?;
    module.add_function(wrap_pyfunction!(evaluate, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
