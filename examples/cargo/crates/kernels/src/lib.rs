//! Generates a kernel for each shape of layer, and keeps the kernels on disk.

mod cache;
mod generate;

pub use cache::Cache;
pub use generate::Kernel;
