//! Reading datasets, on small generated files.

mod training;
