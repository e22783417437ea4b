//! Hadoop's wire and file formats. Nothing here knows of the agent.

pub mod acl;
pub mod auth_to_local;
pub mod conf;
pub mod cookie;
pub mod credentials;
pub mod gssapi;
pub mod hdfs;
pub mod ipc;
pub mod keystore;
pub mod keytab;
pub mod policy;
pub mod roots;
pub mod sasl;
pub mod shuffle;
pub mod ssl;
pub mod tfile;
pub mod token;
pub mod writable;
