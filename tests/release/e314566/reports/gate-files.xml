<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite tests="3" failures="0" errors="3" skipped="0" time="0.0" name="gate">
    <testcase classname="files" name="check:files" time="0.0">
      <error message="[gate] of files has an unknown setting 'misspelt'. Known: check, repro, validate.">check:files ERROR: [gate] of files has an unknown setting 'misspelt'. Known: check, repro, validate.</error>
    </testcase>
    <testcase classname="files" name="repro:files" time="0.0">
      <error message="[gate] of files has an unknown setting 'misspelt'. Known: check, repro, validate.">repro:files ERROR: [gate] of files has an unknown setting 'misspelt'. Known: check, repro, validate.</error>
    </testcase>
    <testcase classname="files" name="validate:files" time="0.0">
      <error message="[gate] of files has an unknown setting 'misspelt'. Known: check, repro, validate.">validate:files ERROR: [gate] of files has an unknown setting 'misspelt'. Known: check, repro, validate.</error>
    </testcase>
  </testsuite>
</testsuites>
