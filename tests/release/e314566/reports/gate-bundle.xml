<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite tests="3" failures="0" errors="0" skipped="0" time="0.529" name="gate">
    <testcase classname="bundle" name="check:bundle" time="0.006">
      <system-out>check:bundle passed: the delivered bytes are those of rules/bundle.lock</system-out>
    </testcase>
    <testcase classname="bundle" name="repro:bundle" time="0.522">
      <system-out>repro:bundle passed: all 4 stages are byte-identical</system-out>
    </testcase>
    <testcase classname="bundle" name="validate:bundle" time="0.001">
      <system-out>validate:bundle passed: an earlier verdict stands
  bundle/test: passed (the verdict of bundle/test at 2027-01-02 02:03:10 UTC stands, as nothing that it judged has changed)
  A TILE IS A TILE
  A TILE
  MADE
  PLAIN
  Build it once.
  the end</system-out>
    </testcase>
  </testsuite>
</testsuites>
