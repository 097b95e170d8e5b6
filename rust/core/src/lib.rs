//! What loops over links, flows and chunks. This crate knows no Python.

pub mod bounds;
mod colour;
pub mod engine;
pub mod fabric;
mod fold;
pub mod graph;
mod loads;
pub mod lower;
pub mod ragged;
pub mod routing;
pub mod serving;
pub mod shapes;
pub mod synthesis;
pub mod threads;
pub mod traffic;
pub mod verify;
