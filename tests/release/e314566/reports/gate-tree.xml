<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite tests="3" failures="0" errors="0" skipped="2" time="0.007" name="gate">
    <testcase classname="tree" name="check:tree" time="0.007">
      <system-out>check:tree passed: the delivered bytes are those of rules/tree.lock</system-out>
    </testcase>
    <testcase classname="tree" name="repro:tree" time="0.0">
      <skipped message="the rule opts out, with repro = false in [gate]">repro:tree skipped: the rule opts out, with repro = false in [gate]</skipped>
    </testcase>
    <testcase classname="tree" name="validate:tree" time="0.0">
      <skipped message="it has no verdict stage">validate:tree skipped: it has no verdict stage</skipped>
    </testcase>
  </testsuite>
</testsuites>
