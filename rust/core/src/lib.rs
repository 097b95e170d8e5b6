//! The core of railsim: all the code that loops over links, flows, chunks or requests.
//!
//! The main path runs from [`traffic`] patterns, through [`routing`] and [`lower`], to the
//! transfers that the [`engine`] plays. This crate does not depend on Python.

pub mod bounds;
mod colour;
pub mod direction;
pub mod engine;
#[cfg(test)]
mod examples;
pub mod fabric;
mod float_key;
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
