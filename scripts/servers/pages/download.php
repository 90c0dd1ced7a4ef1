<?php
require __DIR__ . '/common.php';
$file = @fopen(HOME . "/www/{$_GET['file']}", 'rb') ?: fail_as_missing();
fpassthru($file);
