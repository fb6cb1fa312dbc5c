//! What stops a run before it trains on a split.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::seen::Seen;
use super::sides::Split;
use crate::data::cases::{LabelMode, Undrawn};
use crate::data::dataset::contents::Dataset;
use crate::data::dataset::sets::Sets;
use crate::data::refusal::{ask, refuse_all};

/// How many cases one line of a message names.
const NAMED: usize = 8;

impl Dataset {
    /// Refuses a split for a new run if it leaks or may leak, if it leaves a class out of training, or if the masks
    /// may not mean what they are taken for.
    pub fn check_split(&self, split: &Split, seen: &Seen) -> Result<()> {
        self.ask_about_masks()?;
        self.refuse_leaks(split)?;
        self.ask_about_patients(split)?;
        let known: Vec<_> = split.test.iter().filter(|&&case| seen.side_of(case).is_some()).copied().collect();
        if !known.is_empty() {
            bail!(
                "the run given with --init has trained or validated on {} of the test cases: {}. Give its split.csv with \
                 --split, or leave the split to d2hu with --resplit",
                known.len(),
                self.listed(&known, split)
            );
        }
        self.refuse_untrained_classes(split)
    }

    fn listed(&self, cases: &[usize], split: &Split) -> String {
        let name = |&case: &usize| Some(format!("{} ({})", self.cases()[case].name, split.subset_of(case)?.name()));
        let mut names: Vec<String> = cases.iter().filter_map(name).collect();
        if names.len() > NAMED {
            let more = format!("and {} more", names.len() - NAMED);
            names.splice(NAMED.., [more]);
        }
        names.join(", ")
    }

    /// Fails with a question where the masks can be read in more than one way.
    pub fn ask_about_masks(&self) -> Result<()> {
        ask(self.0.question.as_deref())?;
        if self.0.options.labels.rule == Some(LabelMode::Exact) {
            return Ok(());
        }
        let cases = self.cases().iter().zip(&self.0.prepared);
        Undrawn::ask(cases.filter_map(|(case, own)| Some((case.masks[0].as_path(), own.undrawn?))), self.classes())
    }

    fn refuse_leaks(&self, split: &Split) -> Result<()> {
        let mut patients = Sets::new(self.cases().len());
        patients.join_by(|case| self.0.layout.pairs[case].group.as_ref());
        let line = |kind: &str, mut cases: Vec<usize>| {
            // One of each side comes first, so that a long list still shows the leak.
            let mut sides = BTreeSet::new();
            let (firsts, rest): (Vec<_>, Vec<_>) = cases.iter().partition(|&&case| sides.insert(split.subset_of(case)));
            cases = [firsts, rest].concat();
            format!("{kind}: {}", self.listed(&cases, split))
        };
        let copies = split.parted(self.copy_sets().members()).map(|cases| {
            let identical = cases.iter().all(|&case| self.content(case) == self.content(cases[0]));
            line(if identical { "identical images" } else { "copies of one image" }, cases)
        });
        let heading = "the given split leaks. Correct it, give --resplit to make a new one, leave copies out with \
            --exclude, or say with --group who the patients are. On more than one side are";
        refuse_all(heading, split.parted(patients.members()).map(|cases| line("one patient", cases)).chain(copies))
    }

    fn ask_about_patients(&self, split: &Split) -> Result<()> {
        let doubts = &self.0.layout.patient_doubts;
        ask(doubts.gaps.as_deref())?;
        let all_known = self.0.layout.pairs.iter().all(|pair| pair.group.is_some());
        for column in doubts.unused.iter().filter(|column| column.coded || !all_known) {
            let mut sets = Sets::new(self.cases().len());
            let values: HashMap<_, _> = column.values.iter().map(|(image, value)| (image.as_path(), value)).collect();
            // A manifest names a DICOM series by its folder.
            sets.join_by(|case| self.cases()[case].image.path().ancestors().take(2).find_map(|path| values.get(path)));
            if let Some(cases) = split.parted(sets.members()).next() {
                bail!(
                    "the column {heading:?} of {} may name patients, and the split would part cases with one value in \
                     it: {}. Give --group {heading:?} to keep them together, or --group '.*' if each file is of \
                     another patient",
                    column.table,
                    self.listed(&cases, split),
                    heading = column.heading,
                );
            }
        }
        Ok(())
    }

    fn refuse_untrained_classes(&self, split: &Split) -> Result<()> {
        let classes = |case: usize| self.prepared(case).extents.iter().map(|extent| extent.class);
        let trained: BTreeSet<u8> = split.train.iter().flat_map(|&case| classes(case)).collect();
        let lines = (1..).zip(&self.classes().foreground).filter(|(class, _)| !trained.contains(class));
        let lines = lines.filter_map(|(class, known)| {
            let mut cases: Vec<usize> = [&split.val[..], &split.test].concat();
            cases.retain(|&case| classes(case).any(|own| own == class));
            (!cases.is_empty()).then(|| format!("class {} is only in {}", known.name, self.listed(&cases, split)))
        });
        let heading = "a class that no training case has cannot be learned. Add cases that have it, leave it out with \
            --foreground or --ignore, or give --resplit if the split is the dataset's own";
        refuse_all(heading, lines)
    }
}

impl Split {
    /// Reads what [`Split::to_csv`] gave, for a new run. Cases that the file does not list are in no subset.
    pub fn read_csv(path: &Path, dataset: &Dataset) -> Result<Self> {
        let split = Self::read_stored(path, dataset)?;
        let checked = dataset.check_split(&split, &Seen::default());
        checked.map(|()| split).with_context(|| format!("cannot use the split in {}", path.display()))
    }
}
