# Your own captures: set data.normal and data.intrusion, or data.labelled.
name: files
